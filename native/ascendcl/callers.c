// Finds the executable's own part in a call that a library, such as ACLLite, makes for it.
#include <execinfo.h>
#include <link.h>

#include "channel.h"

enum { MOST_FRAMES = 16 };

static uintptr_t code_start, code_size;

static int note_code(struct dl_phdr_info* executable, size_t size, void* unused) {
  (void)size, (void)unused;
  for (int i = 0; i < executable->dlpi_phnum; i++) {
    const ElfW(Phdr)* segment = &executable->dlpi_phdr[i];
    if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X)) {
      code_start = executable->dlpi_addr + segment->p_vaddr;
      code_size = segment->p_memsz;
    }
  }
  return 1;  // the executable comes first
}

__attribute__((constructor)) static void on_load(void) {
  dl_iterate_phdr(note_code, NULL);
  // The first backtrace loads the unwinder, which is not safe in a signal handler.
  void* frame;
  backtrace(&frame, 1);
}

uintptr_t origin_of(uintptr_t caller) {
  if (caller - code_start < code_size) return 0;
  void* frames[MOST_FRAMES];
  int count = backtrace(frames, MOST_FRAMES);
  for (int i = 0; i < count; i++) {
    if ((uintptr_t)frames[i] - code_start < code_size) return (uintptr_t)frames[i];
  }
  return 0;
}
