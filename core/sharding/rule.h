// Factor rules, from which every way to split an op follows. A rule only names the op's loops, as
// an einsum does, and knows no mesh.

#ifndef MESHPLAN_CORE_SHARDING_RULE_H_
#define MESHPLAN_CORE_SHARDING_RULE_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/sharding/emitter.h"

namespace meshplan {

struct Call;
struct Parts;
struct Rule;
struct Strategy;

// Emits what one device runs in place of a node, and returns its first output. Any others have the
// next ids. The call is local.
using Emit = Value (*)(const Call&, const Parts&, Emitter&);

// A way in which a device can run its part of an op, other than by calling it. To add one, write
// its function beside the op's rule, and have the rule offer it.
struct Implementation {
  std::string_view name;  // As a plan's gains have it.
  Emit emit = nullptr;
  // It moves rows between the devices that share a lowered factor, so there must be some.
  bool moves_rows = false;
  // If it needs operands in other placements than the rule gives, this changes them. It returns
  // false for a strategy that it cannot serve.
  bool (*place)(const Rule&, const Mesh&, Strategy&) = nullptr;

  // Settings that its function may read. Each value that is offered is a choice of the search.
  int64_t chunk_rows = 0;   // It takes so many rows at a time.
  bool recomputes = false;  // Backward computes each chunk again.
  bool compiles = false;    // It has compiled blocks.
  std::string_view kernel;  // Of attention: "flash", "cudnn", "efficient" or "flex".

  // The most rows in a chunk, of so many on the device.
  int64_t MostRows(int64_t rows) const;

  bool operator==(const Implementation&) const = default;
};

// A node with bound arguments, and the shapes of its tensors.
struct Call {
  const Node& node;
  std::vector<Sizes> operands;  // In the order of Node::Operands.
  std::vector<Sizes> outputs;
  DType dtype;  // Of the first output.

  // Only for an `Emit`.
  std::vector<DType> operand_dtypes;
  std::vector<bool> is_trained;  // By operand: it gets a gradient.
  Implementation implementation;

  int rank() const { return static_cast<int>(operands.front().size()); }  // Of the first operand.

  // Arguments by name. None and missing ones are 0, false or empty.
  bool Has(std::string_view name) const;
  int64_t Int(std::string_view name) const;
  bool Bool(std::string_view name) const;
  double Real(std::string_view name) const;
  Shape Ints(std::string_view name) const;
  Sizes SizesIn(std::string_view name) const;  // The same with their symbols.
  Value Tensor(std::string_view name) const;
  int Dim(std::string_view name) const;  // A dimension of the first operand, never negative.
};

// The devices that share out the lowered factors of a rule.
struct Parts {
  const Mesh& mesh;
  Axes axes;

  int64_t count() const { return GroupSize(mesh, axes); }
  Argument::Coordinate own() const { return {axes, count()}; }

  // Of this kind along the axes. A split is of `dim`, in the order of the coordinates.
  Placement Placed(AxisPlacement::Kind kind, int dim = 0) const;
};

// An op as a nest of loops. Each loop is a factor, and each tensor dimension is a product of
// factors, major first. Giving a mesh axis to a factor splits every dimension that has it. An
// operand without it is needed whole, and an output without it is a partial sum.
//
//   matmul:   a b, b c -> a c
//   reshape:  (a b) c -> a (b c)
//   softmax:  a B -> a B             A capital is a factor that stays whole.
struct Rule {
  struct Factor {
    Size size;
    bool whole = false;
    bool lowered = false;  // It splits only into runs, and then the op runs as `lower` says.

    bool operator==(const Factor&) const = default;
  };
  using Dimension = absl::InlinedVector<int, 2>;  // Indices into `factors`. None for size 1.
  using Tensor = std::vector<Dimension>;

  std::vector<Factor> factors;
  std::vector<Tensor> operands, outputs;

  // The operand that is added to the sum, as a bias is. Only one device of a sum adds it.
  std::optional<int> addend;
  // The op takes the mean, not the sum, over the factors that its outputs lack.
  bool averages = false;
  // An output that lacks a factor is whole, and no partial sum.
  bool never_sums = false;
  // Dimension 0 of its output is a count: it has only some elements of each of its factors' loops.
  bool selects = false;
  // The operands from this one on have experts as dimension 0. An axis that splits the first
  // operand's tokens may deal those out too, and is then lowered: tokens travel to their experts.
  std::optional<int> first_of_experts;

  // Rewrites a node whose arguments state sizes, given the local shape of its first output.
  std::function<void(Node&, const Sizes&)> localize;
  // For a strategy that splits a lowered factor, and has no implementation.
  Emit lower = nullptr;

  // The search chooses one. Without one the op is called, or lowered.
  std::vector<std::optional<Implementation>> implementations = {std::nullopt};
  // Those that change the numbers, and that the request has not asked for.
  std::vector<Implementation> unasked;

  // Whether anything but the op itself may run.
  bool may_be_rewritten() const { return lower || implementations.back(); }

  // Marks the factors of a dimension as lowered.
  void Lower(const Dimension& dimension, Emit function);

  // A dimension that is one new factor.
  Dimension AddFactor(const Size& size, bool whole = false);

  // The dimension that has `factor`, with as many blocks as the factors before it make.
  std::optional<Split> Locate(const Tensor& tensor, int factor) const;

  std::string ToString() const;
};

// A rule in which nothing splits. It is right for every op.
Rule WholeRule(const Call& call);

// Makes a rule from a label for each dimension: a list for each operand, then for each output.
// Dimensions with one label are one factor, or have size 1 and are broadcast. kWhole stays whole.
// Returns nothing if the labels do not fit the shapes.
inline constexpr int kWhole = -1;
using Labels = absl::InlinedVector<int, 6>;
std::optional<Rule> LabeledRule(const Call& call, const std::vector<Labels>& labels);

// Finds a node's rule, or nothing if it has none for these arguments.
using RuleMaker = std::function<std::optional<Rule>(const Call&)>;

// A rule written as "... m k, k n -> ... m n". A letter is a factor, "_" a dimension that stays
// whole, and "..." any number of broadcast dimensions. Operands may be missing from the end.
RuleMaker Einsum(std::string_view pattern);

// The same for a pattern that depends on the arguments.
std::optional<Rule> Einsum(const Call& call, std::string_view pattern);

// The same for a user's pattern, with the reason if it is malformed or does not fit.
absl::StatusOr<Rule> CheckedEinsum(const Call& call, std::string_view pattern);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_RULE_H_
