#include "core/lowering/evaluation.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

// Names of nodes shift when one is added. Their place among a module's calls of an op seldom does.
std::map<std::tuple<std::string_view, std::string_view, int>, NodeId> ByPlace(const Model& model) {
  std::map<std::pair<std::string_view, std::string_view>, int> calls;
  std::map<std::tuple<std::string_view, std::string_view, int>, NodeId> places;
  for (NodeId id : model.partition.searched_nodes) {
    const Node& node = model.graph.nodes[id];
    places[{node.module_path, node.op, calls[{node.module_path, node.op}]++}] = id;
  }
  return places;
}

bool HaveEqualLoops(const Rule& a, const Rule& b) {
  // The two graphs number their symbols differently.
  const auto loop = [](const Rule::Factor& factor) {
    return std::tuple(factor.size.bound(), factor.whole, factor.lowered);
  };
  return std::ranges::equal(a.factors, b.factors, {}, loop, loop) && a.operands == b.operands &&
         a.outputs == b.outputs && a.addend == b.addend;
}

class EvaluationLowering {
 public:
  EvaluationLowering(const Model& model, const Model& trained, const Layout& layout,
                     const Program& program)
      : model_(model),
        trained_(trained),
        given_(layout),
        program_(program),
        layout_{.mesh = layout.mesh, .meshes = layout.meshes, .schedule = layout.schedule},
        groups_(program.stages.size()) {
    for (size_t stage = 0; stage < program.stages.size(); ++stage) ListGroups(stage);
  }

  absl::StatusOr<Program> Run() && {
    RETURN_IF_ERROR(PlaceParameters());
    RETURN_IF_ERROR(Cut());
    PlaceNodes();
    Program result = Lower(model_, layout_);
    result.parameters.clear();
    result.groups.clear();
    for (size_t stage = 0; stage < result.stages.size(); ++stage) UseGivenGroups(stage, result);
    return result;
  }

 private:
  // A stage's groups by the names of their parameters, and all else that it reads without one.
  void ListGroups(size_t index) {
    const Stage& stage = program_.stages[index];
    for (int at = stage.begin; at < stage.end; ++at) {
      const Segment& segment = program_.segments[at];
      for (const std::string& name : segment.inputs) groups_[index].try_emplace(name);
      for (int group : segment.groups) {
        for (int member : program_.groups[group].parameters) {
          groups_[index][program_.parameters[member].name] = group;
        }
      }
    }
  }

  absl::Status PlaceParameters() {
    std::map<std::string_view, const Input*> known;
    for (const Input& input : trained_.graph.inputs)
      known[trained_.graph.value_names[input.value]] = &input;
    for (const Input& input : model_.graph.inputs) {
      if (input.kind != InputKind::kParameter) continue;
      const std::string& name = model_.graph.value_names[input.value];
      const Input* twin = known[name];
      if (!twin || twin->kind != input.kind || twin->type != input.type ||
          twin->requires_grad != input.requires_grad) {
        return Invalid("its parameter ", Quoted(name), " is not the same in training");
      }
      const bool is_read = given_.shared.contains(twin->value);
      layout_.shared[input.value] =
          is_read ? given_.shared.at(twin->value) : Placement(layout_.mesh.size());
      layout_.storage[input.value] = is_read ? given_.storage.at(twin->value) : Storage();
      if (given_.gathered_in_fp8.contains(twin->value)) layout_.gathered_in_fp8.insert(input.value);
    }
    return absl::OkStatus();
  }

  // A segment runs in the first stage that has its parameters.
  absl::Status Cut() {
    if (groups_.size() == 1) return absl::OkStatus();
    const auto holds = [&](size_t stage, int start) {
      return stage < groups_.size() &&
             absl::c_all_of(
                 model_.partition.ParametersFrom(start),
                 [&](ValueId parameter) {
                   return groups_[stage].contains(model_.graph.value_names[parameter]);
                 });
    };
    bool fits = true;
    const std::vector<int>& starts = model_.partition.stage_starts;
    for (int index = 0; index < starts.size(); ++index) {
      if (index > 0 && !holds(layout_.cuts.size(), index)) layout_.cuts.push_back(starts[index]);
      fits = fits && holds(layout_.cuts.size(), index);
    }
    if (fits && layout_.cuts.size() + 1 == groups_.size()) return absl::OkStatus();
    return Invalid("it reads the parameters in another order than the pipeline's stages hold them");
  }

  void PlaceNodes() {
    const auto places = ByPlace(trained_);
    std::map<NodeId, std::optional<NodeId>> twins;
    for (const auto& [place, id] : ByPlace(model_)) {
      twins[id] = places.contains(place) ? std::optional(places.at(place)) : std::nullopt;
    }
    layout_.strategies.resize(model_.graph.nodes.size());
    for (const auto& [id, twin] : twins) {
      const bool is_equal = twin && HaveEqualLoops(model_.rules[id], trained_.rules[*twin]);
      const Strategy* strategy = layout_.strategies[id] =
          is_equal ? given_.strategies[*twin] : Follow(id);
      const std::vector<ValueId>& outputs = model_.graph.nodes[id].outputs;
      for (size_t i = 0; i < outputs.size(); ++i) {
        const auto shared = is_equal ? given_.shared.find(trained_.graph.nodes[*twin].outputs[i])
                                     : given_.shared.end();
        const bool fits = shared != given_.shared.end() &&
                          FitsDigits(model_.type(outputs[i]), shared->second, layout_.mesh);
        layout_.shared[outputs[i]] = fits ? shared->second : strategy->outputs[i];
      }
    }
  }

  // The strategy that leaves the most bytes of its operands where they are.
  const Strategy* Follow(NodeId id) {
    const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
    const auto unmoved_bytes = [&](const Strategy& strategy) {
      double bytes = 0;
      for (size_t i = 0; i < operands.size(); ++i) {
        const auto held = layout_.shared.find(operands[i]);
        for (size_t axis = 0; held != layout_.shared.end() && axis < layout_.mesh.size(); ++axis) {
          if (held->second[axis] == strategy.operands[i][axis])
            bytes += model_.type(operands[i]).bytes();
        }
      }
      return bytes;
    };
    return &own_.emplace_back(std::ranges::max(
        Strategies(model_.rules[id], model_.factor_blocks[id], layout_.mesh, false), {},
        unmoved_bytes));
  }

  void UseGivenGroups(size_t index, Program& result) const {
    Stage& stage = result.stages[index];
    stage.shared_groups = program_.stages[index].shared_groups;
    for (int at = stage.begin; at < stage.end; ++at) {
      Segment& segment = result.segments[at];
      segment.groups.clear();
      for (const std::string& name : segment.inputs) {
        const auto group = groups_[index].find(name);
        if (group == groups_[index].end() || !group->second) continue;
        if (!absl::c_linear_search(segment.groups, *group->second))
          segment.groups.push_back(*group->second);
      }
    }
  }

  const Model& model_;
  const Model& trained_;
  const Layout& given_;
  const Program& program_;
  Layout layout_;
  std::deque<Strategy> own_;
  std::vector<std::map<std::string_view, std::optional<int>>> groups_;  // By stage.
};

}  // namespace

absl::StatusOr<Program> LowerEvaluation(const Model& model, const Model& trained,
                                        const Layout& layout, const Program& program) {
  return EvaluationLowering(model, trained, layout, program).Run();
}

}  // namespace meshplan
