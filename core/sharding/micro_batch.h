#ifndef MESHPLAN_CORE_SHARDING_MICRO_BATCH_H_
#define MESHPLAN_CORE_SHARDING_MICRO_BATCH_H_

#include "absl/status/statusor.h"
#include "core/graph/runner.h"
#include "core/sharding/model.h"
#include "core/sharding/rows.h"

namespace meshplan {

// The model as it runs on one of `count` equal parts of the batch, where `count` divides
// `rows.max_parts`. Unless rows interact, the mean of the parts' losses is the whole model's loss:
// a sum over rows is scaled by `count`, and what all rows decide together, such as the number of
// valid labels, is an input. The result refers to `whole`.
absl::StatusOr<Model> MicroBatchOf(const Model& whole, const Rows& rows, int count, Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_MICRO_BATCH_H_
