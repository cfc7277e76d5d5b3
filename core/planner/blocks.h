#ifndef MESHPLAN_CORE_PLANNER_BLOCKS_H_
#define MESHPLAN_CORE_PLANNER_BLOCKS_H_

#include <set>
#include <string>
#include <vector>

#include "core/graph/program.h"
#include "core/planner/pins.h"
#include "core/planner/plan.h"
#include "core/sharding/lowering.h"
#include "core/sharding/model.h"

namespace meshplan {

// Describes a layout for people: a block for each set of segments that differ only in the number
// of their layer. `program` is the layout's, which joins no segments.
std::vector<Block> Blocks(const Model& model, const Layout& layout, const Pins& pins,
                          const Program& program);

// The segments at which the model's layers begin, such as "layers.3", and then the one after the
// last layer. In a model without numbered modules, each segment is a layer.
std::vector<int> LayerBorders(const Model& model);

// The segments that are in a layer, and not its first.
std::set<int> InsideLayers(const Model& model);

// For each of the program's segments, the module around the model's segments that it comes from.
std::vector<std::string> SegmentModules(const Model& model, const Program& program);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_BLOCKS_H_
