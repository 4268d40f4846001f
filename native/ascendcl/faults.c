// Has the card say why the program faults, if the CPU has touched device memory.
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "channel.h"

struct range {
  uintptr_t start;
  size_t size;
  struct range* next;
};

static struct range* ranges;  // only ever added to, so the handler needs no lock
static struct sigaction earlier;

static bool is_device_memory(uintptr_t address) {
  struct range* range = __atomic_load_n(&ranges, __ATOMIC_ACQUIRE);
  while (range && address - range->start >= range->size) range = range->next;
  return range;
}

static void on_fault(int number, siginfo_t* fault, void* context) {
  bool is_from_cpu = fault->si_code > 0;
  if (is_from_cpu && is_device_memory((uintptr_t)fault->si_addr)) {
    // The faulting code is often libc's memcpy, so the card gets its callers too.
    void* frames[MOST_WORDS - 1] = {0};
    backtrace(frames, MOST_WORDS - 1);
    struct request request = {.words = {(uintptr_t)fault->si_addr}, .name = "fault"};
    memcpy(&request.words[1], frames, sizeof frames);
    forward(&request);
  }
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN ||
      (earlier.sa_flags & SA_RESETHAND)) {
    sigaction(number, &earlier, NULL);  // the instruction runs again, and faults again
    if (!is_from_cpu) raise(number);
  } else if (earlier.sa_flags & SA_SIGINFO) {
    earlier.sa_sigaction(number, fault, context);
  } else {
    earlier.sa_handler(number);
  }
}

static void install_handler(void) {
  struct sigaction action = {.sa_sigaction = on_fault,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
  sigaction(SIGSEGV, &action, &earlier);
}

void report_faults_in(uintptr_t start, size_t size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_handler);
  struct range* range = malloc(sizeof *range);
  if (!range) return;
  // The card holds its lock while it reserves, so only one thread is here at a time.
  *range = (struct range){start, size, ranges};
  __atomic_store_n(&ranges, range, __ATOMIC_RELEASE);
}
