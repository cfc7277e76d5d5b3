#ifndef MESHPLAN_CORE_GRAPH_PROGRAM_H_
#define MESHPLAN_CORE_GRAPH_PROGRAM_H_

#include <string>
#include <tuple>
#include <vector>

#include "core/graph/graph.h"
#include "core/graph/region.h"

namespace meshplan {

// A parameter as the segments see it: after its group, if it has one, has gathered it.
struct Parameter {
  std::string name;
  Input input;  // With its global type.
  // Never kPartial, and kBroadcast on exactly the axes of its group.
  Placement placement;
};

// How parameters are stored along the axes on which their gradients are summed.
struct Storage {
  Axes shard_axes;      // Dimension 0 is split over these, unevenly if need be.
  Axes replicate_axes;  // Devices along these store equal copies.
  bool hold = false;    // Gathered parameters stay from forward to backward.

  bool needs_group() const { return !shard_axes.empty() || !replicate_axes.empty(); }

  bool operator==(const Storage&) const = default;
  bool operator<(const Storage& other) const {
    return std::tie(shard_axes, replicate_axes, hold) <
           std::tie(other.shard_axes, other.replicate_axes, other.hold);
  }
};

// One unit of FSDP2. Its parameters have one dtype, and at least one dimension.
struct ParameterGroup {
  std::vector<int> parameters;  // Indices into Program::parameters.
  Storage storage;
};

// One call of a graph.
struct Segment {
  int graph = 0;  // An index into Program::graphs.
  // The program's names for the graph's inputs and outputs.
  std::vector<std::string> inputs, outputs;
  // Indices into Program::groups of those gathered around the call, outermost first.
  std::vector<int> groups;
  std::vector<NodeId> keep;     // As in `Checkpoints`, but nodes of the graph.
  std::vector<NodeId> origins;  // For each node of the graph, the model's that it stands for.
};

// A user input, buffer or constant, which every device has whole.
struct ProgramInput {
  std::string name;
  Input input;
};

// What every rank runs in a training step: the prologue, the segments, and backward from the loss.
// A value is freed after the last segment that reads it, unless something has saved it.
struct Program {
  Mesh mesh;
  std::vector<ProgramInput> inputs;
  std::vector<FixedArgument> fixed_arguments;
  std::vector<Parameter> parameters;
  std::vector<ParameterGroup> groups;
  // With local shapes, explicit collectives and named arguments. The types of their inputs have
  // no strides, and every input is of kind kUser.
  std::vector<Graph> graphs;
  Segment prologue;  // Computes the values that depend on no parameter.
  std::vector<Segment> segments;
  std::vector<Region> regions;  // Of segments.
  // The groups that several segments read, gathered around all of them, outermost first.
  std::vector<int> shared_groups;
  std::string loss;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_PROGRAM_H_
