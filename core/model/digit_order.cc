#include "core/model/digit_order.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"

namespace meshplan {
namespace {

bool IsProduct(const Size& size) { return size.varies() && size.digits().size() > 1; }

// Products of the first digits of a size.
class Prefixes {
 public:
  const std::vector<Size>& all() const { return all_; }

  // Returns false if no order of the digits would have both this and the others. Numbers may be
  // factored in several ways, since they divide evenly.
  bool Add(const Size& prefix, bool& changed) {
    for (const Size& other : all_) {
      if (other == prefix) return true;
      const bool has_same_symbols = other / other.coefficient() == prefix / prefix.coefficient();
      if (!has_same_symbols && !other.Divides(prefix) && !prefix.Divides(other)) return false;
    }
    all_.push_back(prefix);
    return changed = true;
  }

  // Where they leave a choice, symbols come before numbers.
  Size Ordered(const Size& size) const {
    std::vector<Size> prefixes = all_;
    prefixes.push_back(size);
    std::ranges::sort(prefixes, {}, [](const Size& prefix) {
      return std::pair(std::ranges::count_if(prefix.digits(), &Digit::varies),
                       prefix.coefficient());
    });
    Size ordered;
    for (const Size& prefix : prefixes) ordered = ordered * (prefix / Gcd(prefix, ordered));
    return ordered;
  }

 private:
  std::vector<Size> all_;
};

class DigitOrder {
 public:
  explicit DigitOrder(Model& model) : model_(model) {}

  void Run(bool inputs_are_ordered) {
    for (const Input& input : model_.graph.inputs) {
      for (int dim = 0; inputs_are_ordered && dim < input.type.sizes.size(); ++dim) {
        Size prefix;
        for (const Digit& digit : input.type.sizes[dim].digits()) {
          of_dims_[{input.value, dim}].Add(prefix = prefix * Size(Digits{digit}), changed_);
        }
      }
    }
    for (NodeId id = 0; id < model_.rules.size(); ++id) AddUses(id);
    for (changed_ = true; std::exchange(changed_, false);) {
      for (const Use& use : uses_) Exchange(use);
      for (const Use& use : std::views::reverse(uses_)) Exchange(use);
    }
    for (const auto& [place, prefixes] : of_dims_) {
      Size& size = model_.trace.values[place.first].type.sizes[place.second];
      size = prefixes.Ordered(size);
    }
    for (const auto& [place, prefixes] : of_factors_) {
      Refine(model_.rules[place.first], place.second, prefixes);
    }
  }

 private:
  // A dimension that is a product, as one node sees it.
  struct Use {
    NodeId node;
    ValueId value;
    int dim;
    Rule::Dimension factors;
  };

  void AddUses(NodeId id) {
    const Node& node = model_.graph.nodes[id];
    Rule& rule = model_.rules[id];
    const auto add = [&](ValueId value, const Rule::Tensor& tensor, bool is_count) {
      const Sizes& sizes = model_.type(value).sizes;
      for (int dim = is_count ? 1 : 0; dim < sizes.size(); ++dim) {
        Size product;
        for (int factor : tensor[dim]) product = product * rule.factors[factor].size;
        if (product != sizes[dim] || product.bound() == 0) {
          for (int factor : tensor[dim]) rule.factors[factor].whole = true;
        } else if (IsProduct(product)) {
          uses_.push_back({id, value, dim, tensor[dim]});
        }
      }
    };
    const std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < operands.size(); ++i) add(operands[i], rule.operands[i], false);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      add(node.outputs[i], rule.outputs[i], rule.selects);
    }
  }

  void Exchange(const Use& use) {
    Prefixes& of_dim = of_dims_[{use.value, use.dim}];
    Size before;
    for (int index : use.factors) {
      Rule::Factor& factor = model_.rules[use.node].factors[index];
      const Size after = before * factor.size;
      bool agree = !factor.whole && of_dim.Add(before, changed_) && of_dim.Add(after, changed_);
      if (agree && IsProduct(factor.size)) {
        Prefixes& of_factor = of_factors_[{use.node, index}];
        for (const Size& prefix : of_factor.all()) agree &= of_dim.Add(before * prefix, changed_);
        for (const Size& prefix : of_dim.all()) {
          if (before.Divides(prefix) && prefix.Divides(after)) {
            agree &= of_factor.Add(prefix / before, changed_);
          }
        }
      }
      factor.whole = !agree;
      before = after;
    }
  }

  static void Refine(Rule& rule, int index, const Prefixes& prefixes) {
    const Rule::Factor factor = rule.factors[index];
    if (factor.whole) return;
    rule.factors[index].whole = true;  // No dimension has it any more.
    Rule::Dimension digits;
    for (const Digit& digit : prefixes.Ordered(factor.size).digits()) {
      digits.push_back(static_cast<int>(rule.factors.size()));
      rule.factors.push_back({Size(Digits{digit}), /*whole=*/false, factor.lowered});
    }
    for (auto* tensors : {&rule.operands, &rule.outputs}) {
      for (Rule::Dimension& dimension : *tensors | std::views::join) {
        const auto* found = absl::c_find(dimension, index);
        if (found != dimension.end()) {
          dimension.insert(dimension.erase(found), digits.begin(), digits.end());
        }
      }
    }
  }

  Model& model_;
  std::vector<Use> uses_;
  std::map<std::pair<ValueId, int>, Prefixes> of_dims_;
  std::map<std::pair<NodeId, int>, Prefixes> of_factors_;
  bool changed_ = false;
};

}  // namespace

void OrderDigits(Model& model, bool inputs_are_ordered) {
  DigitOrder(model).Run(inputs_are_ordered);
}

}  // namespace meshplan
