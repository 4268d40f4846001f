// HostVector: a Program over broadcast inputs. A one-line `copy` program is the rounding kernel.
#include "broadcast.h"
#include "vector/program.h"

namespace ge {
namespace {

constexpr Index kTaskSize = 16 * Program::kTile;

// Elements [start, start + count) of a broadcast input, in place if possible, else in `tile`.
template <class Element>
Operand fetch(const Element* data, const BroadcastMap& map, Index start, Index count, void* room) {
  Element* const tile = static_cast<Element*>(room);
  const auto& axes = map.axes();
  const auto [run, stride] = axes[0];
  const auto within = [&](Index span) { return start % span + count <= span; };
  if (within(run) && stride == 0) {
    std::fill_n(tile, kC0, data[map(start)]);
    return {tile, true};
  }
  if (within(run) && count % kLanes == 0) return {data + map(start), false};
  if (run == kC0 && stride == 1 && axes.size() > 1 && within(run * axes[1].size))
    return {data + map(start), true};  // one block's channels, over the pixels of NC1HWC0
  for (Index done = 0; done < count;) {
    const Index length = std::min(run - (start + done) % run, count - done);
    const Element* source = data + map(start + done);
    if (stride == 0)
      std::fill_n(tile + done, length, *source);
    else
      std::copy_n(source, length, tile + done);
    done += length;
  }
  std::fill(tile + count, tile + ceil_div(count, kLanes) * kLanes, Element{});
  return {tile, false};
}

class HostVector final : public Kernel {
 public:
  explicit HostVector(const Attributes& attributes) : program_(attributes.text("program")) {}

  void run(Context& context) const override {
    const int inputs = program_.input_count();
    require(context.input_count() == inputs, "the program and the node differ in their inputs");
    std::vector<Tensor> tensors;
    Shape shape;
    for (int i = 0; i < inputs; ++i) {
      tensors.push_back(context.input(i));
      shape = broadcast(shape, tensors[i].shape);
    }
    std::vector<Values> data;
    std::vector<BroadcastMap> maps;
    for (const Tensor& tensor : tensors) {
      data.push_back(values_of(tensor));
      maps.emplace_back(tensor.shape, shape);
    }
    const Target output = allocate_values(context, shape);
    const Index size = product(shape.begin(), shape.end());

    context.parallel_for(ceil_div(size, kTaskSize), [&](Index task) {
      static thread_local Buffer buffer;
      float* const tiles = buffer.reserve((inputs + 1) * Program::kTile);
      const Index end = std::min(size, (task + 1) * kTaskSize);
      for (Index start = task * kTaskSize; start < end; start += Program::kTile) {
        const Index count = std::min(Program::kTile, end - start);
        Operand operands[Program::kMaxInputs];
        for (int i = 0; i < inputs; ++i)
          operands[i] = data[i].with([&](auto* values) {
            return fetch(values, maps[i], start, count, tiles + (i + 1) * Program::kTile);
          });
        if (count % kLanes == 0) {
          program_.run(operands, count, output + start);
        } else {
          program_.run(operands, ceil_div(count, kLanes) * kLanes, tiles);
          copy_values(Values(tiles), count, output + start);
        }
      }
    });
  }

 private:
  Program program_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostVector)
