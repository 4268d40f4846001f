// What a kernel sees of its host. Nothing here names onnxruntime, so the kernels, which are built
// once for each instruction set, stay apart from the bridge, which is built once.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace ge {

using Index = std::int64_t;
using Shape = std::vector<Index>;

// ONNX's element type codes.
constexpr int kAnyType = 0, kFloat32 = 1, kInt8 = 3, kInt32 = 6, kInt64 = 7, kFloat16 = 10;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline std::string to_string(const Shape& shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline void require_shape(const Shape& actual, const Shape& expected, const char* what) {
  if (actual != expected)
    throw std::invalid_argument(std::string(what) + " has shape " + to_string(actual) +
                                ", expected " + to_string(expected));
}

inline Index product(Shape::const_iterator first, Shape::const_iterator last) {
  Index result = 1;
  for (; first != last; ++first) result *= *first;
  return result;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

struct Tensor {
  int type;
  Shape shape;
  const void* data;

  Index size() const { return product(shape.begin(), shape.end()); }
  const float* floats() const {
    require(type == kFloat32, "expected a float32 tensor");
    return static_cast<const float*>(data);
  }
  const std::int32_t* integers() const {
    require(type == kInt32, "expected an int32 tensor");
    return static_cast<const std::int32_t*>(data);
  }
  const Index* indices() const {
    require(type == kInt64, "expected an int64 tensor");
    return static_cast<const Index*>(data);
  }
};

// A missing attribute throws.
class Attributes {
 public:
  virtual Index integer(const char* name) const = 0;
  virtual Shape integers(const char* name) const = 0;
  virtual float real(const char* name) const = 0;
  virtual std::string text(const char* name) const = 0;

 protected:
  ~Attributes() = default;
};

class Context {
 public:
  virtual Index input_count() const = 0;
  virtual Tensor input(Index index) const = 0;
  // The model declares each output's type. It must be `type`, unless that is kAnyType.
  virtual void* allocate(Index index, const Shape& shape, int type) = 0;
  virtual int output_type(Index index) const = 0;  // of one that is allocated
  // Tasks must write disjoint memory: then no result depends on the number of threads.
  virtual void parallel_for(Index count, const std::function<void(Index)>& task) = 0;

  float* output(const Shape& shape) { return static_cast<float*>(allocate(0, shape, kFloat32)); }

 protected:
  ~Context() = default;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  // May be called from several threads at once.
  virtual void run(Context& context) const = 0;
};

using KernelFactory = Kernel*(const Attributes&);

}  // namespace ge

// Exports a kernel from an instruction set's library, where the bridge finds it by name.
#define GE_EXPORT_KERNEL(Name)                                                 \
  extern "C" __attribute__((visibility("default"))) ge::Kernel* ge_emu_##Name( \
      const ge::Attributes& attributes) {                                      \
    return new ge::Name(attributes);                                           \
  }
