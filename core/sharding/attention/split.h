// How devices run attention when they share one sequence of queries. Each may get all keys and
// values, or their parts may go round a ring.

#ifndef MESHPLAN_CORE_SHARDING_ATTENTION_SPLIT_H_
#define MESHPLAN_CORE_SHARDING_ATTENTION_SPLIT_H_

#include "core/sharding/rule.h"

namespace meshplan {

// Each gives the rule its lowering and its implementations. The call has as many queries as keys.
void SplitCausalAttention(const Call& call, Rule& rule);
void SplitMaskedAttention(const Call& call, Rule& rule);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_ATTENTION_SPLIT_H_
