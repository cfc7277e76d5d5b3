// A standard layout as pins: what each mesh axis is for. They name no module, so they hold for any
// model. Each method drops the options that go against a role, unless that would leave none, as
// where an axis does not divide a size. It refers to `model` and `rows`.

#ifndef MESHPLAN_CORE_PLANNER_CONSTRAINTS_AXIS_ROLES_H_
#define MESHPLAN_CORE_PLANNER_CONSTRAINTS_AXIS_ROLES_H_

#include <vector>

#include "core/model/model.h"
#include "core/model/rows.h"
#include "core/plan/options.h"
#include "core/planner/cost/parameter_costs.h"
#include "core/sharding/strategy.h"

namespace meshplan {

class AxisRoles {
 public:
  AxisRoles(const StandardLayout& layout, const Model& model, const Rows& rows,
            int devices_per_node);

  // An axis for each of dp, fsdp, cp and tp that is above 1. `ep` may cut them further.
  static Mesh MeshOf(const StandardLayout& layout, const Model& model, int devices_per_node);

  // The factor of `ep` that reuses ranks of `tp`.
  static int TensorRanksOfExperts(const StandardLayout& layout);

  bool gathers_each_layer() const { return layout_.zero == 3 || layout_.fsdp > 1; }

  void NarrowParameter(ValueId parameter, std::vector<ParameterOption>& options) const;
  void NarrowValue(ValueId value, std::vector<Placement>& placements) const;
  void NarrowNode(NodeId id, std::vector<Strategy>& strategies) const;

 private:
  enum Role { kData, kShardedData, kContext, kTensor };

  struct Axis {
    Role role;
    int size;
    bool deals_experts = false;
  };

  static std::vector<Axis> AxesFor(const StandardLayout& layout, const Model& model,
                                   int devices_per_node);
  bool Suits(ValueId value, int axis, const AxisPlacement& placement) const;
  Storage StorageOf(ValueId parameter, const Placement& placement) const;

  StandardLayout layout_;
  const Model* model_;
  const Rows* rows_;
  std::vector<Axis> axes_;
  std::vector<bool> crosses_;  // By ValueId: it passes from one segment to the next.
  std::vector<bool> between_;  // By NodeId: it lies before or after its layer's weight matrices.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_CONSTRAINTS_AXIS_ROLES_H_
