#include "core/recompute/rotor_table.h"

#include <sys/mman.h>

#include <cmath>
#include <limits>
#include <new>
#include <numeric>
#include <vector>

#include "hwy/aligned_allocator.h"
#include "hwy/cache_control.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/recompute/rotor_table.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace meshplan::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

size_t TileBytes() { return 2 * hn::Lanes(hn::ScalableTag<uint8_t>()); }

// Fills the table one tile of memory amounts at a time, each two vectors wide. A subproblem needs
// only shorter ones with the same memory or less, so the loop over checkpoints stays in the cache.
template <typename Time>
class Filler {
 public:
  Filler(const Chain& chain, Time* times) : chain_(chain), times_(times) {
    std::partial_sum(chain.ftime.begin(), chain.ftime.end(), elapsed_.begin() + 1);
    for (int t = 0; t <= n_; ++t) {
      for (int s = t; s >= 0; --s) {
        const size_t index = SubproblemIndex(s, t);
        const int64_t rest = s < t ? chain.xbar[s + 1] + keep_all_[index + 1] : 0;
        keep_all_[index] = std::max(KeepNeed(chain, s, t), rest);
        if (s == t) continue;
        sweeps_[index] = std::max(sweeps_[SubproblemIndex(s, t - 1)], SweepNeed(chain, s, t - 1));
      }
    }
  }

  void Fill(int64_t slots) {
    for (first_ = 0; first_ <= slots; first_ += Width()) {
      for (int t = 0; t <= n_; ++t) {
        for (int s = t; s >= 0; --s) Solve(s, t);
      }
    }
  }

 private:
  using Tag = hn::ScalableTag<Time>;
  using Vector = hn::Vec<Tag>;
  static constexpr Tag kTag = {};
  static constexpr Time kInfinity = std::numeric_limits<Time>::infinity();

  static int64_t Lanes() { return hn::Lanes(kTag); }
  static int64_t Width() { return 2 * Lanes(); }

  static void Store(Vector low, Vector high, Time* tile) {
    hn::Store(low, kTag, tile);
    hn::Store(high, kTag, tile + Lanes());
  }

  // The tile that starts at this amount of memory.
  Time* Tile(int s, int t, int64_t first) const {
    return times_ + first * subproblems_ + SubproblemIndex(s, t) * Width();
  }

  // The current tile again, by s and then by t.
  Time* Row(int s, int t) { return &rows_[SubproblemIndex(t - s, n_ - s) * Width()]; }

  // Infinite in the lanes whose amount of memory is below `need`.
  Vector From(int64_t need, Vector times) const {
    const auto lacks = hn::FirstN(kTag, std::clamp<int64_t>(need - first_, 0, Lanes()));
    return hn::IfThenElse(lacks, hn::Set(kTag, kInfinity), times);
  }

  // The times of (s, t) when `taken` of the memory is not available.
  HWY_INLINE void Beside(int s, int t, int64_t taken, Vector& low, Vector& high) const {
    HWY_ALIGN Time both[4 * hn::MaxLanes(kTag)];
    const int64_t offset = (first_ - taken) & (Width() - 1);
    for (int64_t i = 0; i <= Width(); i += Width()) {
      const int64_t first = first_ - taken - offset + i;
      if (first < 0 || first > first_) {
        Store(hn::Set(kTag, kInfinity), hn::Set(kTag, kInfinity), both + i);
        continue;
      }
      const Time* tile = Tile(s, t, first);
      Store(hn::Load(kTag, tile), hn::Load(kTag, tile + Lanes()), both + i);
      hwy::Prefetch(Tile(s, std::min(t + 1, n_), first));
    }
    low = hn::LoadU(kTag, both + offset);
    high = hn::LoadU(kTag, both + offset + Lanes());
  }

  void Solve(int s, int t) {
    Vector low = hn::Zero(kTag), high = low;
    if (first_ < keep_all_[SubproblemIndex(s, t)]) {
      if (s < t) Beside(s + 1, t, chain_.xbar[s + 1], low, high);
      low = From(KeepNeed(chain_, s, t), low);
      high = From(KeepNeed(chain_, s, t) - Lanes(), high);
      TryCheckpoints(s, t, low, high);
    }
    Store(low, high, Tile(s, t, first_));
    Store(low, high, Row(s, t));
    Beside(s, t, chain_.x[s], low, high);
    const Vector before = hn::Set(kTag, elapsed_[s]);
    Store(hn::Add(low, before), hn::Add(high, before), &later_[s * Width()]);
  }

  HWY_INLINE void TryCheckpoints(int s, int t, Vector& best_low, Vector& best_high) {
    const auto need = [&](int k) {
      return chain_.GradientAfter(t) + sweeps_[SubproblemIndex(s, k)];
    };
    const Time *later = &later_[(s + 1) * Width()], *earlier = Row(s, s);
    const auto sum = [&](int64_t i) {
      return hn::Add(hn::Load(kTag, later + i), hn::Load(kTag, earlier + i));
    };
    Vector low = hn::Set(kTag, kInfinity), high = low;
    if (need(t) <= first_) {
      for (int64_t i = 0; i < (t - s) * Width(); i += Width()) {
        low = hn::Min(low, sum(i));
        high = hn::Min(high, sum(i + Lanes()));
      }
    } else {
      for (int k = s + 1; k <= t && need(k) < first_ + Width(); ++k) {
        low = hn::Min(low, From(need(k), sum((k - s - 1) * Width())));
        high = hn::Min(high, From(need(k) - Lanes(), sum((k - s - 1) * Width() + Lanes())));
      }
    }
    const Vector before = hn::Set(kTag, elapsed_[s]);
    best_low = hn::Min(best_low, hn::Sub(low, before));
    best_high = hn::Min(best_high, hn::Sub(high, before));
  }

  const Chain& chain_;
  Time* const times_;
  const int n_ = chain_.length();
  const size_t subproblems_ = SubproblemIndex(0, n_ + 1);
  int64_t first_ = 0;  // The current tile's least amount of memory.

  std::vector<double> elapsed_ = std::vector<double>(n_ + 1);  // Forward time before each stage.
  // By subproblem: the memory in which it recomputes nothing, and that of forwards from s up to t.
  std::vector<int64_t> keep_all_ = std::vector<int64_t>(subproblems_), sweeps_ = keep_all_;
  hwy::AlignedFreeUniquePtr<Time[]> rows_ = hwy::AllocateAligned<Time>(subproblems_ * Width());
  // By k: the time of the forwards before k, and of (k, t) beside its checkpoint.
  hwy::AlignedFreeUniquePtr<Time[]> later_ = hwy::AllocateAligned<Time>((n_ + 2) * Width());
};

void FillFloats(const Chain& chain, int64_t slots, float* times) {
  Filler(chain, times).Fill(slots);
}

void FillDoubles(const Chain& chain, int64_t slots, double* times) {
  Filler(chain, times).Fill(slots);
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace meshplan::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshplan {
namespace {

HWY_EXPORT(TileBytes);
HWY_EXPORT(FillFloats);
HWY_EXPORT(FillDoubles);
HWY_EXPORT(TargetName);

// Whether the times are whole numbers, with sums that a float would round.
bool NeedsDoubles(const Chain& chain) {
  double most = 0;
  for (int i = 0; i < chain.length(); ++i) {
    if (chain.ftime[i] != std::floor(chain.ftime[i])) return false;
    most += chain.ftime[i] * (chain.length() - i + 1);
  }
  return most >= 1 << std::numeric_limits<float>::digits;
}

// In small pages, the faults of a large table take as long as its arithmetic.
template <typename Time>
std::shared_ptr<Time[]> Allocate(size_t count) {
  static constexpr std::align_val_t kHugePage{2 << 20};
  auto* times = static_cast<Time*>(operator new(count * sizeof(Time), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(times, count * sizeof(Time), MADV_HUGEPAGE);
#endif
  return {times, [](Time* memory) { operator delete(memory, kHugePage); }};
}

}  // namespace

RotorTable::RotorTable(const Chain& chain, int64_t slots)
    : subproblems_(SubproblemIndex(0, chain.length() + 1)) {
  const auto fill = [&]<typename Time>(void (*kernel)(const Chain&, int64_t, Time*)) {
    width_ = HWY_DYNAMIC_DISPATCH(TileBytes)() / sizeof(Time);
    const auto times = Allocate<Time>((slots / width_ + 1) * subproblems_ * width_);
    kernel(chain, slots, times.get());
    times_ = times;
  };
  NeedsDoubles(chain) ? fill(HWY_DYNAMIC_POINTER(FillDoubles))
                      : fill(HWY_DYNAMIC_POINTER(FillFloats));
}

double RotorTable::At(int s, int t, int64_t memory) const {
  const size_t tile = memory / width_ * subproblems_ + SubproblemIndex(s, t);
  return std::visit(
      [&](const auto& times) -> double { return times[tile * width_ + memory % width_]; }, times_);
}

const char* RotorTable::Target() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

}  // namespace meshplan
#endif
