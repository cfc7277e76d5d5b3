// Lowers the model in eval mode onto the parameters of its training program.

#ifndef MESHPLAN_CORE_LOWERING_EVALUATION_H_
#define MESHPLAN_CORE_LOWERING_EVALUATION_H_

#include "absl/status/statusor.h"
#include "core/lowering/lowering.h"
#include "core/model/model.h"
#include "core/program/program.h"

namespace meshplan {

// The program of `model`, which is `trained` in eval mode, on the parameters and stages of
// `program`. It takes no search: a node runs as its twin does in `layout`, and one without a twin
// follows its operands.
absl::StatusOr<Program> LowerEvaluation(const Model& model, const Model& trained,
                                        const Layout& layout, const Program& program);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_EVALUATION_H_
