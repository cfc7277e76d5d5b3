// A program is what every rank runs in a training step. It is the part of a plan that the client
// executes and that replay imitates.
//
//     program    prologue, then stages, in the order of the schedule
//     stage      the run of segments that one mesh has
//     segment    one call of a graph, with the parameter groups that are gathered around it
//     region     a run of segments that is recomputed or offloaded
//
// Its graphs have one device's shapes, and all ranks of a mesh run the same ones. Indices refer to
// the lists of the same program.

#ifndef MESHPLAN_CORE_PROGRAM_PROGRAM_H_
#define MESHPLAN_CORE_PROGRAM_PROGRAM_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/graph/graph.h"
#include "core/program/actions.h"
#include "core/program/region.h"

namespace meshplan {

// A parameter as the segments see it: after its group, if it has one, has gathered it.
struct Parameter {
  std::string name;
  Input input;  // With its global type, in the dtype in which it is stored.
  // Never kPartial, and kBroadcast on exactly the axes of its group.
  Placement placement;
  bool on_host = false;  // As in `Storage`.
  // Its group gathers it in float8. Segments read it only through `meshplan.gathered_fp8`.
  bool gathers_fp8 = false;
};

// The dtypes of mixed-precision training.
struct Precision {
  DType compute, master, reduce;
  bool fp8_products = false;
};

// How long gathered parameters stay.
enum class Gather { kPerPass, kPerMicroBatch, kPerStep };

// How parameters are stored along the axes on which their gradients are summed.
struct Storage {
  Axes shard_axes;      // Dimension `shard_dim` is split over these.
  Axes replicate_axes;  // Devices along these store equal copies.
  Gather gather = Gather::kPerPass;
  // Gradients are summed over `shard_axes` after each micro-batch, not only after the last.
  bool reduces_each = false;
  int shard_dim = 0;  // Only dimension 0 may be split unevenly, or by the placement too.
  // It is in host memory, with its gradient and its optimizer's state. Its group copies it to the
  // device when it gathers, and the gradient back when it reduces. It has no replicas.
  bool on_host = false;

  // Its group is a unit of FSDP2.
  bool has_axes() const { return !shard_axes.empty() || !replicate_axes.empty(); }
  // A group without axes only keeps the cast of master weights, or the copy of the host's, for a
  // whole step. Each micro-batch would otherwise make and save that for itself.
  bool needs_group() const { return has_axes() || gather == Gather::kPerStep; }
  // Each segment that reads it copies it from the host.
  bool is_fetched() const { return on_host && !needs_group(); }
  bool can_gather_fp8() const { return !shard_axes.empty() && shard_dim == 0 && !on_host; }
  // Gathered parameters stay from forward to backward.
  bool holds() const { return gather != Gather::kPerPass; }

  bool operator==(const Storage&) const = default;
  bool operator<(const Storage& other) const {
    const auto fields = [](const Storage& x) {
      return std::tie(x.shard_axes, x.replicate_axes, x.gather, x.reduces_each, x.shard_dim,
                      x.on_host);
    };
    return fields(*this) < fields(other);
  }

  // The most that a device stores of a parameter of this local type. Uneven shards are padded.
  int64_t ShardElements(const TensorType& type, const Mesh& mesh) const;
};

// Parameters that are gathered together. They have one dtype, and at least one dimension.
struct ParameterGroup {
  std::vector<int> parameters;  // Indices into Program::parameters.
  Storage storage;
  std::optional<DType> compute_dtype;  // Left out, the stored one.
  std::optional<DType> reduce_dtype;   // Left out, the computed one.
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
  // Linear layers of the graph whose weights get their gradients in kBackwardWeights. Until then
  // each keeps its input and its output's gradient.
  std::vector<NodeId> deferred;
};

// A user input, buffer or constant.
struct ProgramInput {
  std::string name;
  Input input;  // With its global type.
  // Whole, or with its rows dealt out within each micro-batch, over ascending axes. Empty is whole.
  Placement placement;
};

// A run of a program's segments that one mesh runs. No region crosses its borders, and one value
// passes to the next.
struct Stage {
  int begin = 0, end = 0;
  // Runs before them, for each micro-batch, and computes values that depend on no parameter.
  std::optional<Segment> prologue;
  // The groups that are gathered around all of its segments, outermost first.
  std::vector<int> shared_groups;
};

// How a dimension is dealt out to the micro-batches.
struct RowSplit {
  Split split;
  Size size;  // Of the whole dimension.
};

// How a batch passes through the stages.
struct Schedule {
  int micro_batches = 1;
  int meshes = 1;
  // Of the inputs and the prologue's outputs, those that are cut into micro-batches.
  std::map<std::string, RowSplit> splits;
  std::vector<Actions> actions = {Numbered({{Action::kForward}, {Action::kBackward}})};  // By mesh.
  int64_t rows = 1;    // Of the whole batch.
  bool folds = false;  // As in `MeshOfStage`.
};

struct ProgramOutput {
  std::string name, value;
  std::optional<RowSplit> rows;  // Without them, it is the mean over the micro-batches.
  bool is_update = false;        // As in `OutputName`.
};

// What every rank runs in a training step: the prologue, and for each micro-batch its stages'
// segments and their backward. A value is freed after the last segment that reads it, unless
// something has saved it. The API's message of this name has the whole contract.
struct Program {
  Mesh mesh;
  std::vector<ProgramInput> inputs;
  std::vector<FixedArgument> fixed_arguments;
  std::vector<Parameter> parameters;
  std::vector<ParameterGroup> groups;
  // With local shapes, explicit collectives and named arguments. The types of their inputs have
  // no strides, and every input is of kind kUser.
  std::vector<Graph> graphs;
  Segment prologue;  // Computes values that depend on no parameter, once for the whole batch.
  std::vector<Segment> segments;
  std::vector<Region> regions;  // Of segments.
  std::vector<Stage> stages;
  Schedule schedule;
  std::string loss;
  std::vector<ProgramOutput> outputs;
  std::shared_ptr<const Program> evaluation;
  std::shared_ptr<const Symbols> symbols;  // Null if all batches have one size.
  // By mesh, or empty: what a device still holds of earlier programs' weights and optimizer state.
  std::vector<int64_t> idle_bytes;
  // Offload's copies run beside the kernels, so what they copy is on the device for longer.
  bool overlaps_offload = false;
  bool starts_with_gradients = false;  // A step may add to those of an earlier one.
  // A pass gathers the parameters of so many segments ahead. Only segments that gather count.
  int prefetch_depth = 1;

  int MeshOf(int stage) const { return MeshOfStage(stage, schedule.meshes, schedule.folds); }
  std::vector<int> StagesOf(int mesh) const {
    return StagesOfMesh(mesh, static_cast<int>(stages.size()), schedule.meshes, schedule.folds);
  }

  // The value that a stage after the first gets from the one before, with its local type.
  struct Received {
    const std::string& name;
    const TensorType& type;
  };
  std::optional<Received> ReceivedBy(int stage) const;

  // By parameter: its group, or null.
  std::vector<const ParameterGroup*> GroupsByParameter() const;
  // The shared ones, and then its segments'.
  std::vector<int> GroupsOf(const Stage& stage) const;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PROGRAM_PROGRAM_H_
