// HostPython: hands a node's tensors to a Python callback, with no copy.
#include <atomic>

#include "ort/factories.h"

namespace ge {
namespace {

// Mirrored in ge_emu/runtime/bridge.py.
struct View {
  const void* data;
  const Index* shape;
  Index rank, type;
};
using Allocate = void*(Context*, Index output, const Index* shape, Index rank);
using Callback = int(Index handle, const View* inputs, Index count, Allocate*, Context*);

std::atomic<Callback*> python_callback{nullptr};

// An exception must not unwind through Python, so failure is a null result.
void* allocate(Context* context, Index output, const Index* shape, Index rank) {
  try {
    return context->allocate(output, Shape(shape, shape + rank), kAnyType);
  } catch (const std::exception&) {
    return nullptr;
  }
}

class HostPython final : public Kernel {
 public:
  explicit HostPython(const Attributes& attributes) : handle_(attributes.integer("handle")) {}

  void run(Context& context) const override {
    Callback* const callback = python_callback;
    require(callback, "this node runs only inside a ge_emu.Session");
    std::vector<Tensor> tensors;
    for (Index i = 0; i < context.input_count(); ++i) tensors.push_back(context.input(i));
    std::vector<View> views;
    for (const Tensor& tensor : tensors)
      views.push_back({tensor.data, tensor.shape.data(), Index(tensor.shape.size()), tensor.type});
    require(callback(handle_, views.data(), views.size(), allocate, &context) == 0,
            "the Python kernel failed");
  }

 private:
  Index handle_;
};

}  // namespace

Kernel* make_python_kernel(const Attributes& attributes) { return new HostPython(attributes); }

}  // namespace ge

GE_EXPORT void ge_emu_set_python_callback(ge::Callback* callback) {
  ge::python_callback = callback;
}
