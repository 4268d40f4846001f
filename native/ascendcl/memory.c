// The card's orders about the program's memory.
//
// The kernel does every access, so a wild address fails and does not crash. They are raw system
// calls, since a sanitizer would end the program where the card is to report.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "channel.h"

enum { PAGES_AT_ONCE = 1024 };

static bool is_mapped(uintptr_t address, size_t size) {
  size_t page = sysconf(_SC_PAGESIZE);
  uintptr_t end = address + (size ? size : 1);
  unsigned char residence[PAGES_AT_ONCE];
  if (end < address) return false;
  for (uintptr_t at = address - address % page; at < end; at += PAGES_AT_ONCE * page) {
    size_t length = end - at < PAGES_AT_ONCE * page ? end - at : PAGES_AT_ONCE * page;
    if (syscall(SYS_mincore, at, length, residence)) return false;
  }
  return true;
}

// Copies between the program's memory and the file. Gives whether every byte got there.
static bool transfer(long system_call, int file, uintptr_t address, size_t size, uint64_t offset) {
  return syscall(system_call, file, address, size, offset) == (long)size;
}

// Gives a string's bytes with its zero, or 0 if it cannot be read. `offset` is scratch in the file.
static size_t measure(int file, uintptr_t address, size_t most, uint64_t offset) {
  size_t page = sysconf(_SC_PAGESIZE);
  for (size_t length = 0; length < most; length++) {
    uintptr_t at = address + length;
    bool is_new_page = length == 0 || at % page == 0;
    if (is_new_page && !transfer(SYS_pwrite64, file, at, 1, offset)) return 0;
    if (!*(const volatile char*)at) return length + 1;
  }
  return 0;
}

// Gives the address of a new mapping, or 0. A core dump leaves it out, since it is mostly holes.
static uintptr_t map(size_t size, int protection, int flags, int file, uint64_t offset) {
  void* start = mmap(NULL, size, protection, flags | MAP_NORESERVE, file, offset);
  if (start == MAP_FAILED) return 0;
  madvise(start, size, MADV_DONTDUMP);
  return (uintptr_t)start;
}

uint64_t carry_out(const struct order* order, int shared_file) {
  uintptr_t address = order->words[0];
  size_t size = order->words[1];
  uint64_t offset = order->words[2];
  switch (order->kind) {
    case PROBE:
      return is_mapped(address, size);
    case MEASURE:
      return measure(shared_file, address, size, offset);
    case READ:
      return transfer(SYS_pwrite64, shared_file, address, size, offset);
    case WRITE:
      return transfer(SYS_pread64, shared_file, address, size, offset);
    case SHARE:
      return map(size, PROT_READ | PROT_WRITE, MAP_SHARED, shared_file, offset);
    case RESERVE:
      address = map(size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (address) report_faults_in(address, size);
      return address;
  }
  return 0;
}
