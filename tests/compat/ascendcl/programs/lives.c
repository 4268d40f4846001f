// Starts, forks and ends in the way that its argument names.
#include <errno.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"

static aclrtContext context;
static Net net;

static void run(void) { OK(aclmdlExecute(net.id, net.inputs, net.outputs)); }

static void load_and_fill(void) {
  net = load("m.om");
  OK(aclrtMemset(address_in(net.inputs, 0), 1920, 0, 1920));
}

static void hold_many_blocks(void) {
  for (int i = 0; i < 150; i++) device_block(8);
}

static void run_and_unload(void) {
  run();
  unload(net);
  puts("cleaned up");
}

static void on_interrupt(int number) {
  run_and_unload();
  exit(number);
}

static void on_cancel(void* unused) { printf("%d\n", aclrtSetCurrentContext(context) || unused); }

static void* listen_for_ever(void* unused) {
  OK(aclrtSetCurrentContext(context));
  pthread_cleanup_push(on_cancel, NULL);
  for (;;) aclrtProcessReport(-1);
  pthread_cleanup_pop(0);
  return unused;
}

static void check_reply(void* unused) { OK(aclDataTypeSize(ACL_DOUBLE) != 8 || unused); }

static void* call_for_ever(void* unused) {
  uint32_t count;
  pthread_cleanup_push(check_reply, NULL);
  for (;;) aclrtGetDeviceCount(&count);
  pthread_cleanup_pop(0);
  return unused;
}

static void* call_and_meet(void* barrier) {
  OK(aclrtSetCurrentContext(context));
  pthread_barrier_wait(barrier);
  return NULL;
}

// The threads use most of the descriptors that the program may have.
static void start_many_threads(void) {
  enum { THREADS = 40 };
  struct rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = 64;
  setrlimit(RLIMIT_NOFILE, &files);
  context = start();
  pthread_t threads[THREADS];
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, call_and_meet, &barrier);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

// Sockets of its own take the numbers of the card's descriptors.
static void reuse_descriptors(void) {
  int ends[2];
  for (int file = 3; file < 30; file++) close(file);
  for (int i = 0; i < 10; i++) socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
}

static void* run_for_ever(void* unused) {
  OK(aclrtSetCurrentContext(context));
  while (!unused) run();
  return NULL;
}

static void* wait_on_the_card(void* unused) {
  OK(aclrtSetCurrentContext(context));
  OK(aclrtSubscribeReport(pthread_self(), NULL));
  puts("ready");
  printf("%d\n", aclrtProcessReport(-1));
  return unused;
}

static void fork_in_every_way(void) {
  void* block;
  ACL_APP_LOG(ACL_INFO, "this is no use of a device");
  if (!fork()) {
    start();
    printf("before: %d\n", aclrtFree(device_block(8)));
    exit(0);
  }
  wait(NULL);
  start();
  void* own = device_block(8);
  if (!fork()) {
    printf("after: %d\n", aclrtMallocHost(&block, 8));
    exit(0);
  }
  while (wait(NULL) > 0) {
  }
  printf("parent: %d %d\n", errno == ECHILD, aclrtFree(own));
}

int main(int count, char** arguments) {
  const char* way = arguments[count - 1];
  pthread_t thread;
  setbuf(stdout, NULL);
  if (!strcmp(way, "fork")) {
    fork_in_every_way();
  } else if (!strcmp(way, "no card")) {
    printf("%d %d\n", aclInit(NULL), aclmdlCreateDesc() == NULL);
  } else if (!strcmp(way, "at exit")) {
    atexit(run_and_unload);
    start();
    load_and_fill();
  } else if (!strcmp(way, "leak")) {
    start();
    device_block(8);
  } else if (!strcmp(way, "killed")) {
    context = start();
    hold_many_blocks();
    load_and_fill();
    pthread_create(&thread, NULL, run_for_ever, NULL);
    usleep(20000);
    raise(SIGKILL);
  } else if (!strcmp(way, "fault")) {
    char data[ROOM];
    start();
    hold_many_blocks();
    memcpy(data, device_block(ROOM), ROOM - count);  // the fault
    puts(data);
  } else if (!strcmp(way, "interrupted")) {
    context = start();
    load_and_fill();
    signal(SIGALRM, on_interrupt);
    ualarm(20000, 0);
    run_for_ever(NULL);
  } else if (!strcmp(way, "cancel")) {
    context = start();
    pthread_create(&thread, NULL, listen_for_ever, NULL);
    OK(aclrtSubscribeReport(thread, NULL));
    usleep(50000);
    pthread_cancel(thread);
    pthread_join(thread, NULL);
    OK(aclrtLaunchCallback(free, NULL, ACL_CALLBACK_BLOCK, NULL));
    printf("%d\n", aclrtSynchronizeStream(NULL));
  } else if (!strcmp(way, "cancel often")) {
    start();
    for (int round = 0; round < 1000; round++) {
      pthread_create(&thread, NULL, call_for_ever, NULL);
      usleep(2000 + round);
      pthread_cancel(thread);
      pthread_join(thread, NULL);
    }
  } else if (!strcmp(way, "many threads")) {
    start_many_threads();
  } else if (!strcmp(way, "closes all")) {
    start();
    reuse_descriptors();
    printf("%d\n", aclrtSetDevice(0));
  } else if (!strcmp(way, "execve")) {
    start();
    device_block(600 << 20);
    if (count == 2) execl(arguments[0], arguments[0], "again", way, NULL);
    _exit(0);
  } else if (!strcmp(way, "card dies")) {
    context = start();
    pthread_create(&thread, NULL, wait_on_the_card, NULL);
    pthread_join(thread, NULL);
    printf("%d\n", aclrtSetDevice(0));
  }
}
