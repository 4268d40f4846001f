// HostSdca: one pass of stochastic dual coordinate ascent. Each visit sees all the earlier ones,
// so it runs on one thread.
#include <numeric>

#include "aicpu/sdca_features.h"
#include "aicpu/sdca_losses.h"

namespace ge {
namespace {

constexpr Index kStateColumns = 4;

// SplitMix64, so that the reference can draw the same numbers.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}
  double uniform() { return (scramble(state_ += 0x9e3779b97f4a7c15) >> 11) * 0x1p-53; }

  Shape permutation(Index count) {
    Shape order(count);
    std::iota(order.begin(), order.end(), 0);
    for (Index i = count - 1; i > 0; --i) std::swap(order[i], order[Index(uniform() * (i + 1))]);
    return order;
  }

 private:
  std::uint64_t state_;
};

Shape weighted_order(std::vector<double> scores, Random& random) {
  const Index count = scores.size();
  std::partial_sum(scores.begin(), scores.end(), scores.begin());
  const double total = count ? scores.back() : 0;
  std::vector<double> chances(count, 1);
  Shape order;
  for (Index rejected = 0;
       total > 0 && std::isfinite(total) && Index(order.size()) < count && rejected < count;) {
    const Index drawn =
        std::upper_bound(scores.begin(), scores.end() - 1, random.uniform() * total) -
        scores.begin();
    if (random.uniform() < chances[drawn])
      order.push_back(drawn), chances[drawn] *= 0.1;
    else
      ++rejected;
  }
  for (Index example : random.permutation(count))
    if (Index(order.size()) < count && chances[example] == 1) order.push_back(example);
  return order;
}

struct Problem {
  Index count;
  std::vector<SparseGroup> sparse;
  std::vector<DenseGroup> dense;
  const float *weights, *labels, *state;

  template <class Body>
  void for_groups(Body body) {
    for (SparseGroup& group : sparse) body(group);
    for (DenseGroup& group : dense) body(group);
  }
};

class HostSdca final : public Kernel {
 public:
  explicit HostSdca(const Attributes& attributes)
      : loss_(attributes.text("loss_type")),
        l2_(attributes.real("l2")),
        threshold_(attributes.real("l1") / l2_),
        partitions_(attributes.integer("num_loss_partitions")),
        adaptive_(attributes.integer("adaptive")),
        seed_(attributes.integer("seed")),
        sparse_(attributes.integer("sparse")),
        valued_(attributes.integer("valued")),
        dense_(attributes.integer("dense")) {
    require(l2_ > 0 && threshold_ >= 0 && partitions_ >= 1, "l1, l2 or partitions is out of range");
    require(0 <= valued_ && valued_ <= sparse_ && sparse_ < (1 << 24) && 0 <= dense_ &&
                dense_ < (1 << 24),
            "the numbers of groups are out of range");
  }

  void run(Context& context) const override {
    Problem problem = read_problem(context);
    const Shape order = visiting_order(context, problem);
    float* const state = context.output({problem.count, kStateColumns});
    std::copy_n(problem.state, problem.count * kStateColumns, state);
    for (Index step = 0, last = Index(order.size()) - 1; step <= last; ++step) {
      const auto ahead = [&](Index steps) { return order[std::min(step + steps, last)]; };
      problem.for_groups([&](auto& group) { group.prefetch(ahead(2), ahead(4), ahead(6)); });
      for (const float* soon : {problem.weights + ahead(2), problem.labels + ahead(2),
                                const_cast<const float*>(state) + ahead(2) * kStateColumns})
        __builtin_prefetch(soon);
      visit(problem, order[step], state + order[step] * kStateColumns);
    }
    Index output = 1;
    problem.for_groups([&](auto& group) {
      group.write_deltas(
          static_cast<float*>(context.allocate(output++, {group.width()}, kFloat32)));
    });
  }

 private:
  // Where the lists start among the inputs.
  Index first_dense() const { return 2 * sparse_ + valued_; }
  Index first_ids() const { return first_dense() + dense_ + 2; }
  Index state_input() const { return first_ids() + 2 * sparse_ + dense_; }

  Problem read_problem(Context& context) const {
    const Tensor weights = context.input(first_ids() - 2), labels = context.input(first_ids() - 1);
    const Tensor state = context.input(state_input());
    const Index count = weights.size();
    require_shape(labels.shape, {count}, "example_labels");
    require_shape(state.shape, {count, kStateColumns}, "example_state_data");
    Problem problem{count, {}, {}, weights.floats(), labels.floats(), state.floats()};
    for (Index i = 0; i < count; ++i) {
      loss_.label(problem.labels[i]);
      require(problem.weights[i] >= 0, "an example's weight cannot be negative");
    }
    for (Index g = 0; g < sparse_; ++g) {
      const Tensor values = context.input(g < valued_ ? 2 * sparse_ + g : 0);
      problem.sparse.emplace_back(count, context.input(g), context.input(sparse_ + g),
                                  g < valued_ ? &values : nullptr, context.input(first_ids() + g),
                                  context.input(first_ids() + sparse_ + g));
    }
    for (Index g = 0; g < dense_; ++g)
      problem.dense.emplace_back(count, context.input(first_dense() + g),
                                 context.input(state_input() - dense_ + g));
    return problem;
  }

  Shape visiting_order(Context& context, Problem& problem) const {
    if (context.input_count() > state_input() + 1) {
      const Tensor given = context.input(state_input() + 1);
      const Shape order(given.indices(), given.indices() + given.size());
      for (Index example : order)
        require(example >= 0 && example < problem.count, "order names an example out of range");
      return order;
    }
    std::uint64_t seed = scramble(seed_);
    for (Index i = 0; i < problem.count; ++i) {
      std::uint32_t dual;
      std::memcpy(&dual, problem.state + i * kStateColumns, sizeof dual);
      seed += dual;
    }
    Random random(seed);
    if (!adaptive_) return random.permutation(problem.count);
    std::vector<double> scores(problem.count);
    for (Index i = 0; i < problem.count; ++i) {
      const Products sums = multiply(problem, i);
      const double slope = loss_.slope(loss_.label(problem.labels[i]), sums.given);
      scores[i] = problem.weights[i] * std::sqrt(sums.norm + l2_ * loss_.smoothness()) *
                  std::abs(problem.state[i * kStateColumns] + slope);
    }
    return weighted_order(std::move(scores), random);
  }

  Products multiply(Problem& problem, Index example) const {
    Products sums;
    problem.for_groups(
        [&](auto& group) { group.multiply(example, partitions_, threshold_, sums); });
    return sums;
  }

  void visit(Problem& problem, Index example, float* row) const {
    const Products sums = multiply(problem, example);
    const double y = loss_.label(problem.labels[example]), c = problem.weights[example], a = row[0];
    const double next = loss_.next_dual(y, a, sums.current, partitions_ * c * sums.norm / l2_);
    problem.for_groups([&](auto& group) { group.add(example, (next - a) * c / l2_); });
    row[0] = next;
    row[1] = c * loss_.primal(y, sums.given);
    row[2] = loss_.is_feasible(y, a) ? c * loss_.dual(y, a) : kInfinity;
    row[3] = c;
  }

  Loss loss_;
  double l2_, threshold_, partitions_;
  bool adaptive_;
  Index seed_, sparse_, valued_, dense_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostSdca)
