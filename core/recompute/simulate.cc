#include "core/recompute/simulate.h"

#include <algorithm>
#include <vector>

#include "core/base/status.h"

namespace meshplan {
namespace {

using enum Operation::Kind;

class Simulator {
 public:
  explicit Simulator(const Chain& chain) : chain_(chain) { Set(x_, 0, true); }

  // Returns whether the operation has its operands.
  bool Run(Operation::Kind kind, int i) {
    if (kind == kLoss) i = n_;
    if (i < 0 || i > n_ || !(x_.is_live[i] || xbar_.is_live[i])) return false;
    if (kind > kBackward) return true;
    if (kind == kLoss) return Backward(n_);
    if (i == n_) return false;
    if (kind == kBackward) return xbar_.is_live[i + 1] && Backward(i);

    Values& output = kind == kForwardEnable ? xbar_ : x_;
    Need(output.sizes[i + 1] + chain_.ftmp[i]);
    Set(output, i + 1, true);
    if (kind == kForward || kind == kForwardNoGrad) Set(x_, i, false);
    return true;
  }

  bool done() const { return next_backward_ < 0; }
  int64_t peak() const { return peak_; }

 private:
  struct Values {
    const std::vector<int64_t>& sizes;
    std::vector<bool> is_live = std::vector<bool>(sizes.size());
  };

  bool Backward(int i) {
    if (next_backward_ != i) return false;
    Need(chain_.btmp[i]);
    if (i < n_) Set(xbar_, i + 1, false);
    Set(x_, i, false);
    --next_backward_;
    return true;
  }

  void Need(int64_t more) {
    peak_ = std::max(peak_, live_ + chain_.GradientAfter(next_backward_) + more);
  }

  void Set(Values& values, int i, bool is_live) {
    if (values.is_live[i] != is_live) live_ += is_live ? values.sizes[i] : -values.sizes[i];
    values.is_live[i] = is_live;
  }

  const Chain& chain_;
  const int n_ = chain_.length();
  Values x_{chain_.x}, xbar_{chain_.xbar};
  int next_backward_ = n_;
  int64_t live_ = 0, peak_ = 0;
};

}  // namespace

absl::StatusOr<Simulation> Simulate(const Chain& chain, const Sequence& sequence) {
  Simulator simulator(chain);
  for (const Operation& operation : sequence.Flattened()) {
    for (int stage = operation.stage; stage <= operation.last; ++stage) {
      if (simulator.done() || !simulator.Run(operation.kind, stage)) {
        return Invalid(operation.ToString(), " lacks an operand");
      }
    }
  }
  if (!simulator.done()) return Invalid("the sequence ends before B_0");
  return Simulation{sequence.Cost(&chain) + chain.btime.back(), simulator.peak()};
}

}  // namespace meshplan
