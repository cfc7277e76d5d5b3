#include "core/runner/measurement.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/graph/key.h"
#include "core/graph/resize.h"

namespace meshplan {
namespace {

constexpr double kFar = std::numeric_limits<double>::infinity();

std::string FamilyOf(const Graph& call) {
  const Node& node = call.nodes.front();
  Key key;
  key.Add(node.op).Add(node.overload).Add(node.no_grad);
  key.Add(node.autocast ? node.autocast->name() : "");
  for (const Input& input : call.inputs) {
    key.Add(input.type.dtype.name()).Add(input.type.rank()).Add(input.requires_grad);
  }
  return key.bytes();
}

double Ratio(int64_t a, int64_t b) {
  return std::max({a, b, int64_t{1}}) / std::max<double>(std::min(a, b), 1);
}

// Between two calls of one family. It is 1 for equal shapes.
double Distance(const Graph& a, const Graph& b) {
  double distance = 1;
  for (size_t i = 0; i < a.inputs.size(); ++i) {
    const TensorType &x = a.inputs[i].type, &y = b.inputs[i].type;
    if (Ratio(x.elements(), y.elements()) > Calibration::kMaxSizeRatio) return kFar;
    for (int dim = 0; dim < x.rank(); ++dim) distance *= Ratio(x.shape[dim], y.shape[dim]);
  }
  return distance;
}

}  // namespace

Graph CallOf(Node node, absl::Span<const Input> operands) {
  Graph call;
  for (const Input& operand : operands) {
    call.inputs.push_back({.value = call.AddValue(absl::StrCat("x", call.inputs.size())),
                           .type = operand.type,
                           .requires_grad = operand.requires_grad});
    call.inputs.back().type.DropContiguousStrides();
  }
  node.MapOperands([next = 0](ValueId) mutable { return next++; });
  for (ValueId& output : node.outputs) {
    output = call.AddValue(absl::StrCat("y", call.outputs.size()));
    call.outputs.push_back(output);
  }
  node.name = "call";
  node.module_path.clear();
  node.rule.reset();
  node.seed_axes.reset();
  call.nodes.push_back(std::move(node));
  DropSymbols(call);
  return call;
}

void Calibration::Add(Entry entry) {
  const std::string key = Key().Add(entry.measurement.call).bytes();
  if (entries_.contains(key)) return;
  const Entry& added = entries_[key] = std::move(entry);
  families_[FamilyOf(added.measurement.call)].push_back(&added);
}

const Calibration::Entry* Calibration::Find(const Graph& call) const {
  const auto found = entries_.find(Key().Add(call).bytes());
  return found == entries_.end() ? nullptr : &found->second;
}

const Calibration::Entry* Calibration::FindSimilar(const Graph& call) const {
  const auto family = families_.find(FamilyOf(call));
  if (family == families_.end()) return nullptr;
  const Entry* closest = nullptr;
  double least = kFar;
  for (const Entry* entry : family->second) {
    if (const double distance = Distance(call, entry->measurement.call); distance < least) {
      least = distance;
      closest = entry;
    }
  }
  return closest;
}

}  // namespace meshplan
