// Appends the nodes that stand for one node of a model. They are in its module and its grad mode,
// and are named after it, not uniquely.

#ifndef MESHPLAN_CORE_SHARDING_EMITTER_H_
#define MESHPLAN_CORE_SHARDING_EMITTER_H_

#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/graph/arg.h"

namespace meshplan {

Argument::List ListOf(std::span<const Value> values);

// What the nodes of one graph have derived from its values, by a name for the derivation.
using Derived = std::map<std::pair<std::string_view, ValueId>, std::vector<Value>>;

class Emitter {
 public:
  Emitter(Graph& graph, const Node& origin, Derived* derived = nullptr)
      : graph_(graph),
        derived_(derived),
        like_{.name = origin.name,
              .module_path = origin.module_path,
              .no_grad = origin.no_grad,
              .keeps_dtype = origin.keeps_dtype,
              .balances_router = origin.balances_router} {}

  // `op` is like "add.Tensor", and is ATen's unless it is like "meshplan::routed_linear". Returns
  // the first output. The others have the next ids.
  Value Op(std::string_view op, const std::vector<Arg>& args, int outputs = 1);

  // The same for an op whose one output has no operand's sizes.
  Value Op(std::string_view op, const std::vector<Arg>& args, const Sizes& shape);

  Value Exchange(Value value, const Collective& collective);

  // The collectives from one placement to another. `global` is the value's type, which is needed
  // only if a split dimension may differ between batches.
  Value Convert(Value value, const Placement& from, const Placement& to, const Mesh& mesh,
                bool has_gradient = true, const TensorType& global = {});

  // A loop over chunks of `size` rows. In what `body` emits, each of `rows` stands for its chunk.
  // It writes its results in place, and returns the last that an evaluation needs. The loop returns
  // the first of `rows`.
  Value ForChunks(const std::vector<Value>& rows, int64_t size, absl::FunctionRef<Value()> body);

  // `value` as a function of `sources`. What `backward` emits runs in backward, and returns their
  // gradients. The earlier values that it reads are saved.
  Value WithBackward(Value value, const std::vector<Value>& sources,
                     absl::FunctionRef<std::vector<Value>(Value gradient)> backward);

  // A linear function of `source`, whose gradient is what `transposed` makes of the result's.
  Value WithTranspose(Value source, absl::FunctionRef<Value(Value)> function,
                      absl::FunctionRef<Value(Value)> transposed);

  // What `body` emits, as a compiled block that returns tensors of these types. With a gradient it
  // saves all that it reads.
  std::vector<Value> Compiled(std::vector<TensorType> types,
                              absl::FunctionRef<std::vector<Value>()> body,
                              bool has_gradient = false);

  // What `derive` makes of `value`, unless an earlier node of the graph has made that already. It
  // cannot be called for a nested graph.
  std::vector<Value> Once(std::string_view name, Value value,
                          absl::FunctionRef<std::vector<Value>()> derive);
  // What that has made so far, or nothing.
  std::vector<Value> Known(std::string_view name, Value value) {
    return Once(name, value, [] { return std::vector<Value>(); });
  }

  // The places that fit `room` in queues of these `lengths`, and the sum of what `body` gives for
  // the later ones.
  std::pair<Value, Value> LaterRounds(Value lengths, int64_t room,
                                      absl::FunctionRef<Value(Value places)> body);

  // A copy of a node that reads what `made` has for its operands. It adds its outputs there.
  void Copy(const Node& node, std::map<ValueId, ValueId>& made);

  // Makes a graph of what `emit` emits. Its inputs are `read`, to which it adds the other earlier
  // values that it reads.
  std::shared_ptr<const Graph> Nested(std::vector<Value>& read,
                                      absl::FunctionRef<std::vector<Value>()> emit);

  // Gives the last node the name and the outputs of the one that it replaces.
  void StandFor(const Node& node) {
    last().name = node.name;
    last().outputs = node.outputs;
    if (!node.shapes.empty()) last().shapes = node.shapes;
  }

  Node& last() { return graph_.nodes.back(); }

 private:
  Value AddCollectives(Value value, Placement now, const Placement& to, const Mesh& mesh,
                       bool has_gradient, const TensorType& global);

  Graph& graph_;
  Derived* derived_;
  Node like_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_EMITTER_H_
