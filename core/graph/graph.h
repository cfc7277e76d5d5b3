// A forward pass as a list of calls of PyTorch's ATen operators. It has no weights and no code.
//
//     inputs   x, weight
//     nodes    h = aten.linear(x, weight)
//              loss = aten.sum(h)
//     outputs  loss
//
// Only the inputs have types. Those of all other values come from running the graph, which gives a
// `Trace`. The same struct holds a user's model, with global shapes, and the pieces of a program,
// with one device's shapes and explicit collectives.

#ifndef MESHPLAN_CORE_GRAPH_GRAPH_H_
#define MESHPLAN_CORE_GRAPH_GRAPH_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/graph/placement.h"
#include "core/graph/tensor_type.h"
#include "core/sizes/symbols.h"

namespace meshplan {

using ValueId = int;  // An index into Graph::value_names.
using NodeId = int;   // An index into Graph::nodes.

// An argument of an operator.
struct Argument {
  struct None {
    bool operator==(const None&) const = default;
  };
  struct Value {
    ValueId id;
    bool operator==(const Value&) const = default;
  };
  struct Device {  // The one that the graph runs on.
    bool operator==(const Device&) const = default;
  };
  struct StridedLayout {
    bool operator==(const StridedLayout&) const = default;
  };
  // Only in programs: the device's index among the `parts` that differ along `axes`, row-major.
  struct Coordinate {
    Axes axes;
    int64_t parts = 1;
    bool operator==(const Coordinate&) const = default;
  };
  enum class MemoryFormat { kContiguous, kPreserve, kChannelsLast, kChannelsLast3d };
  using List = std::vector<Argument>;

  std::variant<None, Value, int64_t, double, bool, std::string, DType, Device, StridedLayout,
               MemoryFormat, List, Coordinate>
      data;
  std::string name;  // Its name in the schema. Empty if it is positional or in a list.
  // If it varies, `data` is its value for the largest batch. That of a double is one symbol.
  Size size;

  bool operator==(const Argument&) const = default;
};

enum class InputKind { kUser, kParameter, kBuffer, kConstant };

struct Input {
  ValueId value = 0;
  InputKind kind = InputKind::kUser;
  TensorType type;
  bool requires_grad = false;
  std::vector<std::string> aliases;   // The model's other names for this tensor.
  std::string argument;               // For a user input, its place in the model's call.
  std::string data;                   // For a small constant, its elements.
  std::optional<double> pad;          // For a user input, what fills short rows up.
  std::optional<DType> stored_dtype;  // Of a parameter that is cast to `type` for use.
  bool is_hidden_matrix = false;      // A matrix that is no embedding and no output layer.

  DType stored() const { return stored_dtype.value_or(type.dtype); }

  bool operator==(const Input&) const = default;
};

// An argument of the model that is no tensor, and whose value is part of the nodes.
struct FixedArgument {
  std::string argument;
  std::string value;
};

// What the caller says about a node, in place of what LibTorch would do. The API's message of this
// name describes the fields.
struct OpRule {
  std::vector<TensorType> outputs;
  std::vector<int> saved_operands, saved_outputs;
  int64_t saved_bytes = 0;
  int64_t fwd_flop = 0, bwd_flop = 0;
  bool is_matmul = false;
  std::string sharding;
};

// The op of a node that has a `collective`. Its one argument is the tensor.
inline constexpr std::string_view kCollectiveOp = "meshplan.collective";

// The op of a node that has a `backward`. Its arguments are three lists of tensors: values, which
// it returns as they are; sources, which get gradients; and what is saved for computing those.
inline constexpr std::string_view kWithBackwardOp = "meshplan.with_backward";

// The op that finds a symbol that counts the true elements of a mask. Its arguments are their
// number in each of the mask's rows, the symbol, and the number of those rows.
inline constexpr std::string_view kCountOp = "meshplan.count";

// Attention in which each query sees one run of the keys. One overload also changes each score by
// a formula, which reads terms that broadcast against the scores, and tables that it indexes.
inline constexpr std::string_view kMaskedAttentionOp = "meshplan.masked_attention";
inline constexpr std::string_view kScoredOverload = "scored";
// Another looks whether the mask is only the causal one, and then runs cuDNN's kernel.
inline constexpr std::string_view kCheckedOverload = "checked";

// The cross entropy of a linear layer's result. The search chooses how to run it in chunks.
inline constexpr std::string_view kLinearCrossEntropyOp = "meshplan.linear_cross_entropy";

// A compiled block: cheap operators that run as one. Its `body` has them, its one argument lists
// the body's inputs, and its rule says what it saves and how it splits.
inline constexpr std::string_view kCompiledOp = "meshplan.compiled";

// A loop, which also has a `body`. Its arguments are two lists of tensors and a number of rows.
// The body runs once for each chunk of so many rows of the first list, and gets the second whole.
// It leaves its results in these tensors, of which the node returns the first.
inline constexpr std::string_view kForChunksOp = "meshplan.for_chunks";

// A `body` that takes each row by itself, with the same arguments. It returns what the body gives
// for all rows. Unless the number is 0, it takes so many at a time, and again in backward.
inline constexpr std::string_view kTiledOp = "meshplan.tiled";

// Each token's weighted sum over the experts that it has chosen. Its arguments are the tokens,
// their experts and their gates, and a list of tensors that have the experts as dimension 0. Its
// `body` computes it, for any numbers of tokens, choices and experts.
inline constexpr std::string_view kRoutedExpertsOp = "meshplan.routed_experts";

// A loop over queues that may be longer than a program has room for. Its arguments are their
// lengths, a list of tensors, and that room. It returns the places in a queue that the room covers,
// and the sum of what its `body` gives for all later ones, a quarter of the room at a time. The
// body gets those places and the tensors. It saves nothing, and runs again in backward.
inline constexpr std::string_view kLaterRoundsOp = "meshplan.later_rounds";
inline int64_t LaterRoundSize(int64_t room) { return (room + 3) / 4; }

// The best fused attention that a program may call by name. Without one, PyTorch chooses.
enum class AttentionKernel : uint8_t { kNone, kCpu, kFlash, kCudnn };

struct Graph;

struct Node {
  std::string name;
  std::string op;        // "aten.add"
  std::string overload;  // "Tensor". Empty for the default one.
  std::vector<Argument> args;
  std::vector<ValueId> outputs;  // The tensors that it returns, with lists flattened.
  std::string module_path;
  bool no_grad = false;
  std::optional<DType> autocast;
  std::optional<OpRule> rule;
  // From the gradients of the outputs, and the saved tensors, to the gradients of the sources.
  std::shared_ptr<const Graph> backward;
  std::shared_ptr<const Graph> body;  // A request's graph has none.
  bool keeps_dtype = false;           // A precision does not narrow it.
  // A hidden linear layer could multiply in float8. The search may choose that if it is asked for.
  enum class Fp8 : uint8_t { kImpossible, kPossible, kAsked } fp8 = Fp8::kImpossible;
  AttentionKernel attention = AttentionKernel::kNone;  // That of the devices.
  bool compiles = false;                               // Its implementations have compiled blocks.
  bool balances_router = false;                        // It is part of a router's balancing loss.
  // By output. Left out, an output has the sizes of an operand that is as large.
  std::vector<Sizes> shapes;

  // Only in programs.
  std::optional<Collective> collective;
  std::optional<Axes> seed_axes;  // Set for a random op: the axes along which its numbers differ.

  // Whether its rule stands in for the operator, which then never runs.
  bool is_custom() const { return rule && !rule->outputs.empty(); }

  // The values that it reads, in the order of its arguments and with repeats.
  std::vector<ValueId> Operands() const;

  // Replaces each operand, in the same order, with what `replace` returns for it.
  void MapOperands(absl::FunctionRef<ValueId(ValueId)> replace);

  // The argument of this name, or null.
  const Argument* Find(std::string_view argument) const;
  Argument* Find(std::string_view argument);
};

// For a message: `node "y" ("aten.add.Tensor") of module "layers.3"`.
std::string Mention(const Node& node);

// Whether it changes a normalization's running statistics, which no schema says.
bool UpdatesStatistics(const Node& bound);

// Whether it must run once in each pass, even if nothing reads its outputs.
inline bool HasEffect(const Node& bound) {
  return bound.op == kCountOp || UpdatesStatistics(bound);
}

// Whether it is one of the fused attentions.
inline bool IsAttention(const Node& node) {
  return node.op == "aten.scaled_dot_product_attention" || node.op == kMaskedAttentionOp;
}

// What an output after the loss is called.
struct OutputName {
  std::string name;
  bool is_update = false;  // It is the value that the pass leaves in the input of this name.
};

// A forward pass. Every value is defined once, by an input or a node, before any node reads it.
struct Graph {
  std::vector<std::string> value_names;
  std::vector<Input> inputs;
  bool has_input_types = true;  // One inside a node may leave them to that node's operands.
  std::vector<Node> nodes;
  std::vector<ValueId> outputs;  // The first is the loss.
  std::vector<FixedArgument> fixed_arguments;
  std::vector<OutputName> output_names;
  std::string loss_key;           // Where the model's result has the loss, if the caller named it.
  std::optional<DType> autocast;  // That which was around the capture.
  // The model in eval mode, if it was captured. One without nodes says that it is this one.
  std::shared_ptr<const Graph> evaluation;
  // Only a request's graph has these. What is made from it goes on using their ids.
  Symbols symbols;
  std::vector<SymbolId> guards;  // It is the model's graph for the batches in which none is 0.

  // Makes a value, which the caller then defines with an input or a node.
  ValueId AddValue(std::string name);
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_GRAPH_H_
