// Tenants take turns, and each one's items keep their order. With a1 a2 a3 pushed before b1 b2,
// they come out as a1 b1 a2 b2 a3. Items are distinct. Not thread-safe.

#ifndef MESHPLAN_SERVER_JOBS_FAIR_QUEUE_H_
#define MESHPLAN_SERVER_JOBS_FAIR_QUEUE_H_

#include <algorithm>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <utility>

namespace meshplan {

template <typename Item>
class FairQueue {
 public:
  int64_t size() const { return size_; }
  int64_t SizeOf(std::string_view tenant) const {
    const auto lane = std::ranges::find(lanes_, tenant, &Lane::tenant);
    return lane == lanes_.end() ? 0 : std::ssize(lane->items);
  }

  void Push(std::string_view tenant, Item item) { Grow(tenant).push_back(std::move(item)); }
  // For one that has had its turn already.
  void PushFirst(std::string_view tenant, Item item) { Grow(tenant).push_front(std::move(item)); }

  // It must not be empty.
  Item Pop() {
    Lane lane = std::move(lanes_.front());
    lanes_.pop_front();
    Item item = std::move(lane.items.front());
    lane.items.pop_front();
    if (!lane.items.empty()) lanes_.push_back(std::move(lane));
    --size_;
    return item;
  }

  // For both, it must be there.
  void Erase(std::string_view tenant, const Item& item) {
    const auto lane = std::ranges::find(lanes_, tenant, &Lane::tenant);
    size_ -= static_cast<int64_t>(std::erase(lane->items, item));
    if (lane->items.empty()) lanes_.erase(lane);
  }

  // How many come out before it, if none is pushed meanwhile.
  int64_t CountAhead(std::string_view tenant, const Item& item) const {
    const auto own = std::ranges::find(lanes_, tenant, &Lane::tenant);
    const int64_t rounds = std::ranges::find(own->items, item) - own->items.begin();
    int64_t ahead = 0;
    for (auto lane = lanes_.begin(); lane != lanes_.end(); ++lane) {
      ahead += std::min<int64_t>(lane->items.size(), rounds + (lane < own));
    }
    return ahead;
  }

 private:
  struct Lane {
    std::string tenant;
    std::deque<Item> items;  // Not empty.
  };

  std::deque<Item>& Grow(std::string_view tenant) {
    ++size_;
    const auto lane = std::ranges::find(lanes_, tenant, &Lane::tenant);
    return lane != lanes_.end() ? lane->items : lanes_.emplace_back(std::string(tenant)).items;
  }

  std::deque<Lane> lanes_;  // In the order of their turns.
  int64_t size_ = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_JOBS_FAIR_QUEUE_H_
