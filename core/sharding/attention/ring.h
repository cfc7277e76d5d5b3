// Ring attention (Liu et al. 2023). No device has all keys. In each step it attends to one device's
// part, and passes that on meanwhile. Keys swap their halves as the queries do, so each step has
// equal work for all. In backward the parts go round again, each followed by the sum of its
// gradients.

#ifndef MESHPLAN_CORE_SHARDING_ATTENTION_RING_H_
#define MESHPLAN_CORE_SHARDING_ATTENTION_RING_H_

#include <string_view>

#include "core/sharding/rule.h"

namespace meshplan {

// Its parts must always have the same sizes.
bool SuitsRing(const Call& call, std::string_view kernel);

Implementation InRing(std::string_view kernel);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_ATTENTION_RING_H_
