// The maximum is subtracted in the tensor's own dtype; the rest is fp32.
#pragma once

#include "vector/rounding.h"

namespace ge {

// Rows of `size` values that lie `stride` apart. y may be x.
void softmax(Rounding rounding, const float* x, Index rows, Index size, Index stride, float* y);

}  // namespace ge
