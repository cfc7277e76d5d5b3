#include "core/memory/memory.h"

#include <algorithm>
#include <utility>

#include "core/base/checked.h"

namespace meshplan {
namespace {

MemoryByKind& AddTimes(MemoryByKind& sum, int64_t factor, const MemoryByKind& term) {
  CheckedSum(sum.total(), factor * term.total());
  for (Memory::Kind kind :
       {&MemoryByKind::parameter_bytes, &MemoryByKind::gradient_bytes,
        &MemoryByKind::optimizer_bytes, &MemoryByKind::input_bytes, &MemoryByKind::activation_bytes,
        &MemoryByKind::gathered_bytes, &MemoryByKind::workspace_bytes}) {
    sum.*kind += factor * (term.*kind);
  }
  return sum;
}

}  // namespace

MemoryByKind& operator+=(MemoryByKind& sum, const MemoryByKind& term) {
  return AddTimes(sum, 1, term);
}

MemoryByKind& operator-=(MemoryByKind& sum, const MemoryByKind& term) {
  return AddTimes(sum, -1, term);
}

Memory::Block::Block(Block&& other) noexcept { *this = std::move(other); }

Memory::Block& Memory::Block::operator=(Block&& other) noexcept {
  if (this == &other) return *this;
  if (memory_ != nullptr) memory_->Free(*this);
  memory_ = std::exchange(other.memory_, nullptr);
  bytes_ = std::exchange(other.bytes_, 0);
  kind_ = other.kind_;
  window_ = other.window_;
  id_ = other.id_;
  stream_ = other.stream_;
  return *this;
}

Memory::Block::~Block() {
  if (memory_ != nullptr) memory_->Free(*this);
}

void Memory::Block::Relabel(Kind kind) {
  if (memory_ == nullptr) return;
  memory_->live_.*kind_ -= bytes_;
  memory_->live_.*kind += bytes_;
  kind_ = kind;
}

Memory::Block Memory::Allocate(int64_t bytes, Kind kind, Stream stream) {
  const int64_t total = CheckedSum(live_.total(), bytes);
  live_.*kind += bytes;
  if (total > peak_.total()) peak_ = live_;
  window_live_bytes_ += bytes;
  window_peak_bytes_ = std::max(window_peak_bytes_, window_live_bytes_);

  Block block;
  block.memory_ = this;
  block.kind_ = kind;
  block.bytes_ = bytes;
  block.window_ = window_;
  block.id_ = next_id_++;
  block.stream_ = stream;
  List(block, /*is_free=*/false);
  return block;
}

void Memory::StartWindow() {
  ++window_;
  window_live_bytes_ = window_peak_bytes_ = 0;
}

void Memory::Free(const Block& block) {
  live_.*block.kind_ -= block.bytes_;
  if (block.window_ == window_) window_live_bytes_ -= block.bytes_;
  List(block, /*is_free=*/true);
}

void Memory::List(const Block& block, bool is_free) {
  if (lists_events_ && block.bytes_ > 0)
    events_.push_back({block.bytes_, block.id_, block.stream_, is_free});
}

}  // namespace meshplan
