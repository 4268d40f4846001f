// Where the custom ops' kernels come from.
#pragma once

#include "kernel.h"

namespace ge {

// From the library for the best instruction set of this CPU, or the one GE_EMU_ISA names.
Kernel* make_native_kernel(const std::string& name, const Attributes& attributes);

Kernel* make_python_kernel(const Attributes& attributes);

}  // namespace ge

#define GE_EXPORT extern "C" __attribute__((visibility("default")))
