// What the forms of split attention share.

#ifndef MESHPLAN_CORE_SHARDING_ATTENTION_HALVES_H_
#define MESHPLAN_CORE_SHARDING_ATTENTION_HALVES_H_

#include <array>
#include <utility>

#include "core/sharding/rule.h"

namespace meshplan {

// Late queries see more keys than early ones. So each device swaps the second half of its queries
// with the device that is as far from the other end, and then all have the same work:
//
//     device     0     1     2                        0     1     2
//     halves    0 1   2 3   4 5       become         0 5   2 3   4 1
class Halves {
 public:
  Halves(const Call& call, const Parts& parts, bool has_all_keys, Emitter& e)
      : keys_(call.Tensor("key")),
        in_keys_(has_all_keys ? parts.count() : 1),
        parts_(parts),
        e_(e) {}

  // The device's own first half, and the other's second.
  std::pair<Value, Value> Of(Value whole, int dim, bool has_gradient) {
    const Value first = e_.Op("meshplan::halves", {whole, dim, keys_, in_keys_}, 2);
    return {first, Swapped({first.id + 1}, has_gradient)};
  }

  Value Joined(Value first, Value second, int dim) {
    return e_.Op("cat", {ListOf(std::array{first, second}), dim});
  }

  // It undoes itself.
  Value WithOthers(Value whole, int dim, bool has_gradient) {
    const auto [first, second] = Of(whole, dim, has_gradient);
    return Joined(first, second, dim);
  }

  Value Swapped(Value half, bool has_gradient) {
    for (int axis : parts_.axes) {
      half =
          e_.Exchange(half, {{axis},
                             parts_.mesh[axis],
                             CollectiveKind::kMirror,
                             has_gradient ? CollectiveKind::kMirror : CollectiveKind::kIdentity});
    }
    return half;
  }

 private:
  Value keys_;
  int64_t in_keys_;  // How many devices' parts the keys have.
  const Parts& parts_;
  Emitter& e_;
};

inline bool IsTrained(const Call& call) {
  return call.is_trained[0] || call.is_trained[1] || call.is_trained[2];
}

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_ATTENTION_HALVES_H_
