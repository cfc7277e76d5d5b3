// Describes a plan by the model's modules. Nothing here bears on the program.

#ifndef MESHPLAN_CORE_PLANNER_EXPLAIN_BLOCKS_H_
#define MESHPLAN_CORE_PLANNER_EXPLAIN_BLOCKS_H_

#include <string>
#include <vector>

#include "core/lowering/lowering.h"
#include "core/model/model.h"
#include "core/plan/plan.h"
#include "core/planner/constraints/pins.h"
#include "core/program/program.h"

namespace meshplan {

// Describes a layout for people: a block for each set of segments that differ only in the number
// of their layer. `program` is the layout's, which joins no segments.
std::vector<Block> Blocks(const Model& model, const Layout& layout, const Pins& pins,
                          const Program& program);

// For each of the program's segments, the module around the model's segments that it comes from.
std::vector<std::string> SegmentModules(const Model& model, const Program& program);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_EXPLAIN_BLOCKS_H_
