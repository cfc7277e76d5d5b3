// A short way to write a node's arguments in C++: `{Value{x}, 2, {"dtype", DType::kFloat32}}`.

#ifndef MESHPLAN_CORE_GRAPH_ARG_H_
#define MESHPLAN_CORE_GRAPH_ARG_H_

#include <cstdint>
#include <string>
#include <utility>

#include "core/graph/graph.h"

namespace meshplan {

using Value = Argument::Value;

// An argument, from whatever C++ writes for one.
struct Arg : Argument {
  // NOLINTBEGIN(google-explicit-constructor)
  template <typename Data>
  Arg(Data data) : Argument{std::move(data)} {}
  Arg(int number) : Argument{int64_t{number}} {}
  Arg(const Shape& numbers) : Argument{List()} {
    for (int64_t number : numbers) std::get<List>(data).push_back({number});
  }
  Arg(const Size& number) : Argument{number.bound(), "", number.varies() ? number : Size()} {}
  Arg(const Sizes& numbers) : Argument{List()} {
    for (const Size& number : numbers) std::get<List>(data).push_back(Arg(number));
  }
  Arg(const Argument& other) : Argument{other.data, "", other.size} {}
  // NOLINTEND(google-explicit-constructor)
  Arg(std::string name, Arg arg)
      : Argument{std::move(arg.data), std::move(name), std::move(arg.size)} {}
};

inline std::vector<Arg> ArgsOf(const Node& node) {
  std::vector<Arg> args;
  args.reserve(node.args.size());
  for (const Argument& each : node.args) args.emplace_back(each.name, each);
  return args;
}

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_ARG_H_
