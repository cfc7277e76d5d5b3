// Lowers a model of the whole batch to a model of one micro-batch.

#ifndef MESHPLAN_CORE_LOWERING_MICRO_BATCH_H_
#define MESHPLAN_CORE_LOWERING_MICRO_BATCH_H_

#include "absl/status/statusor.h"
#include "core/model/model.h"
#include "core/model/rows.h"
#include "core/runner/runner.h"

namespace meshplan {

// The model as it runs on one of `count` equal parts of the batch, where `count` divides
// `rows.max_parts`. Unless rows interact, the mean of the parts' losses is the whole model's loss:
// a sum over rows is scaled by `count`, and what all rows decide together, such as the number of
// valid labels, is an input. A smaller batch may have fewer and uneven parts, so there a mean is
// weighted by its part's share. The result refers to `whole`.
absl::StatusOr<Model> MicroBatchOf(const Model& whole, const Rows& rows, int count, Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_MICRO_BATCH_H_
