#include "core/program/program.h"

#include <algorithm>

namespace meshplan {

int64_t Storage::ShardElements(const TensorType& type, const Mesh& mesh) const {
  const int64_t elements = type.elements(), shards = GroupSize(mesh, shard_axes);
  if (shards == 1 || elements == 0) return elements;
  const int64_t length = type.shape[shard_dim];
  return elements / length * ((length + shards - 1) / shards);
}

std::optional<Program::Received> Program::ReceivedBy(int stage) const {
  for (int reader = stages[stage].begin; reader < stages[stage].end; ++reader) {
    for (int position = 0; const std::string& name : segments[reader].inputs) {
      for (int maker = stages[stage - 1].begin; maker < stages[stage - 1].end; ++maker) {
        if (std::ranges::count(segments[maker].outputs, name) > 0)
          return Received{name, graphs[segments[reader].graph].inputs[position].type};
      }
      ++position;
    }
  }
  return std::nullopt;
}

std::vector<const ParameterGroup*> Program::GroupsByParameter() const {
  std::vector<const ParameterGroup*> found(parameters.size());
  for (const ParameterGroup& group : groups) {
    for (int member : group.parameters) found[member] = &group;
  }
  return found;
}

std::vector<int> Program::GroupsOf(const Stage& stage) const {
  std::vector<int> all = stage.shared_groups;
  for (int index = stage.begin; index < stage.end; ++index) {
    all.insert(all.end(), segments[index].groups.begin(), segments[index].groups.end());
  }
  return all;
}

}  // namespace meshplan
