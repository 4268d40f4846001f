// The life of the channel: its start, each thread's socket, forks, and the goodbye.
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "acl/acl_base.h"

enum { CLOSE_ON_EXEC = 1, LOWEST_FILE = 10 };

enum state { NOT_STARTED, RUNNING, NO_CARD, LOST, FORKED, CLOSED };

static const struct {
  int error;
  const char* sentence;
} FAILURES[] = {
    [NO_CARD] = {ACL_ERROR_RT_NO_DEVICE,
                 "ge-emu: there is no virtual card: run this program under `ge-emu exec`, or source "
                 "the set_env.sh that `ge-emu toolkit` writes.\n"},
    [LOST] = {ACL_ERROR_RT_LOST_HEARTBEAT,
              "ge-emu: the virtual card's process has ended, so every call fails from now on.\n"},
    [FORKED] = {ACL_ERROR_RT_CONTEXT_NULL,
                "ge-emu: this process was forked after its parent's aclInit, so, as on a card, "
                "every call fails in it: fork before that (107002).\n"},
    [CLOSED] = {ACL_ERROR_RT_LOST_HEARTBEAT,
                "ge-emu: this program has closed the virtual card's file descriptors, so every call "
                "fails from now on: close them before the first call (507010).\n"},
};

struct thread {
  int socket;  // 0 until its first call
  bool is_waiting;
  struct reply taken;  // the reply that a signal handler's call took on its behalf
  struct thread* next;
};

static __thread struct thread self;

// It guards the variables below. It is only ever held with signals blocked.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static enum state state;
static bool has_said_why;
static bool is_in_use;  // whether the card is initialised or has a context, as of the last reply
static int control_socket, shared_file;
static ino_t control_inode;
static struct thread* threads;
static pthread_key_t thread_end;

// Moves a new file above the low numbers, which a program may take for its own streams.
static int moved_up(int file) {
  int moved = fcntl(file, F_DUPFD_CLOEXEC, LOWEST_FILE);
  close(file);
  return moved;
}

static bool open_sockets(int ends[2]) {
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) return false;
  ends[0] = moved_up(ends[0]);
  ends[1] = moved_up(ends[1]);
  return true;
}

static ino_t inode_of(int file) {
  struct stat status;
  return fstat(file, &status) ? 0 : status.st_ino;
}

// If the program has closed all descriptors, our numbers may by now stand for files of its own.
static void check_files(void) {
  if ((state == RUNNING || state == LOST) && inode_of(control_socket) != control_inode) {
    state = CLOSED;
  }
}

static enum state start(void) {
  const char* server = getenv("GE_EMU_SERVER");
  int ends[2];
  if (!server || !open_sockets(ends)) return NO_CARD;
  control_socket = ends[0];
  control_inode = inode_of(control_socket);
  shared_file = moved_up(syscall(SYS_memfd_create, "ge-emu-card", CLOSE_ON_EXEC));
  bool has_started = start_server(server, ends[1], shared_file);
  close(ends[1]);
  return has_started ? RUNNING : NO_CARD;
}

// Hands the card one end of a new socket, which gets a thread of its own there.
static bool connect_thread(void) {
  int ends[2];
  if (!open_sockets(ends)) return false;
  uint64_t greeting[] = {PROTOCOL_VERSION, (uintptr_t)pthread_self()};
  struct iovec data = {greeting, sizeof greeting};
  union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
  } files = {.bytes = {0}};
  files.header.cmsg_len = CMSG_LEN(sizeof(int));
  files.header.cmsg_level = SOL_SOCKET;
  files.header.cmsg_type = SCM_RIGHTS;
  memcpy(CMSG_DATA(&files.header), &ends[1], sizeof(int));
  struct msghdr message = {
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = &files, .msg_controllen = sizeof files};
  // If this fails, nobody has the other end, and the thread's first request finds that out.
  sendmsg(control_socket, &message, MSG_NOSIGNAL);
  close(ends[1]);
  self.socket = ends[0];
  self.next = threads;
  threads = &self;
  pthread_setspecific(thread_end, &self);
  return true;
}

static void disconnect_thread(void* unused) {
  (void)unused;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
  pthread_mutex_lock(&lock);
  check_files();
  for (struct thread** link = &threads; *link; link = &(*link)->next) {
    if (*link == &self) {
      *link = self.next;
      if (state != CLOSED) close(self.socket);
      break;
    }
  }
  self = (struct thread){0};
  pthread_mutex_unlock(&lock);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Says once why there is no card. The lock must be held.
static int failure(void) {
  const char* sentence = FAILURES[state].sentence;
  if (!has_said_why) has_said_why = syscall(SYS_write, STDERR_FILENO, sentence, strlen(sentence));
  return FAILURES[state].error;
}

// Gives 0 if this thread has a socket to a running card, and else the code to fail with.
static int connection_error(void) {
  int cancel_state, error = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  pthread_mutex_lock(&lock);
  if (state == NOT_STARTED) state = start();
  check_files();
  if (state != RUNNING) {
    error = failure();
  } else if (!self.socket && !connect_thread()) {
    error = ACL_ERROR_RT_RESOURCE_ALLOC_FAIL;
  }
  pthread_mutex_unlock(&lock);
  pthread_setcancelstate(cancel_state, NULL);
  return error;
}

static struct reply lost(void) {
  pthread_mutex_lock(&lock);
  if (state == RUNNING) state = LOST;
  struct reply reply = {.error = failure()};
  pthread_mutex_unlock(&lock);
  return reply;
}

// Threads are ordered by the card, as when one waits for another's callback. ThreadSanitizer cannot
// see into that process, so every message passes through the lock, which it does see.
static void order_threads(void) {
  pthread_mutex_lock(&lock);
  pthread_mutex_unlock(&lock);
}

// These two are raw system calls, so that pthread_cancel cannot act with a message half dealt with.
static bool send_message(const void* message, size_t size) {
  order_threads();
  return syscall(SYS_sendto, self.socket, message, size, MSG_NOSIGNAL, NULL, 0) == (long)size;
}

static long receive_order(struct order* order) {
  return syscall(SYS_recvfrom, self.socket, order, sizeof *order, MSG_DONTWAIT, NULL, NULL);
}

static void run_callback(const struct order* order, const sigset_t* program_mask) {
  sigset_t ours;
  pthread_sigmask(SIG_SETMASK, program_mask, &ours);
  // No callback has more than three arguments, and one with fewer ignores the rest.
  ((void (*)(uint64_t, uint64_t, uint64_t))order->words[0])(order->words[1], order->words[2],
                                                            order->words[3]);
  pthread_sigmask(SIG_SETMASK, &ours, NULL);
}

// Carries out orders until the reply comes. The program's signals get through only in the wait and
// in a callback, so a handler never finds a message half dealt with.
static struct reply await_reply(const sigset_t* program_mask) {
  for (;;) {
    struct pollfd socket = {.fd = self.socket, .events = POLLIN};
    self.is_waiting = true;
    ppoll(&socket, 1, NULL, program_mask);
    if (!self.is_waiting) return self.taken;
    self.is_waiting = false;
    struct order order;
    long size = receive_order(&order);
    if (size < 0 && errno == EAGAIN) continue;
    if (size != sizeof order) return lost();
    order_threads();
    if (order.kind == REPLY) {
      __atomic_store_n(&is_in_use, order.words[1], __ATOMIC_RELAXED);
      return (struct reply){.word = order.words[0]};
    }
    uint64_t answer = 0;
    if (order.kind == CALL) {
      run_callback(&order, program_mask);
    } else {
      answer = carry_out(&order, shared_file);
    }
    if (!send_message(&answer, sizeof answer)) return lost();
  }
}

struct reply forward(const struct request* request) {
  int program_errno = errno;
  sigset_t all, program_mask;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &program_mask);
  // Programs clean up in their handler of Ctrl-C, or as a cancelled thread unwinds. The call that
  // was interrupted must end first, so the card is told not to wait in it for callbacks.
  struct reply interrupted = {0};
  if (self.is_waiting) {
    send_message(&INTERRUPTION, sizeof INTERRUPTION);
    interrupted = await_reply(&program_mask);
  }
  struct reply reply = {.error = connection_error()};
  if (!reply.error) {
    reply = send_message(request, sizeof *request) ? await_reply(&program_mask) : lost();
  }
  self.taken = interrupted;
  pthread_sigmask(SIG_SETMASK, &program_mask, NULL);
  errno = program_errno;
  return reply;
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

// Lets a forked process start a card of its own. The binding of Python does so after every fork.
EXPORT void geEmuForgetParent(void) {
  if (state == FORKED) {
    self.socket = 0;
    is_in_use = false;
    state = NOT_STARTED;
  }
}

// The card must see its sockets close when the parent ends, and must get no word from the child.
static void after_fork_in_child(void) {
  check_files();
  if (state == RUNNING || state == LOST) {
    for (struct thread* thread = threads; thread; thread = thread->next) close(thread->socket);
    close(control_socket);
    close(shared_file);
    threads = NULL;
    self = (struct thread){.socket = -1};
    state = FORKED;
    if (!is_in_use) geEmuForgetParent();  // the parent has done no more than log, or the like
  }
  pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void on_load(void) {
  pthread_key_create(&thread_end, disconnect_thread);
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

// It runs after the program's own destructors. Only a process that gets here had its chance to free
// everything, so only then does the card list its leaks.
__attribute__((destructor)) static void say_goodbye(void) {
  if (__atomic_load_n(&state, __ATOMIC_RELAXED) == RUNNING) {
    forward(&(struct request){.name = "goodbye"});
  }
}
