// A linear layer whose three products run in float8, by torchao's default recipe. Each operand is
// scaled so that its largest element is the type's largest number. Activations and weights have
// four bits of exponent, and gradients five. A device scales its own part, so nothing is exchanged.
//
// Layers that read one input share its quantized copies, and save one of those in its place.

#include <optional>
#include <utility>
#include <vector>

#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

struct Float8 {
  std::string_view dtype;
  double largest;
};

constexpr Float8 kPrecise{"float8_e4m3fn", 448}, kRanging{"float8_e5m2", 57344};

// The kernel sums along the rows of both its operands, so a matrix may be needed in two layouts.
struct Quantized {
  Value plain, transposed, scale;

  explicit Quantized(const std::vector<Value>& results)
      : plain(results.front()), transposed(results.end()[-2]), scale(results.back()) {}
};

struct Matrix {
  Value value;
  int64_t rows, columns;
};

std::vector<Value> Quantize(const Matrix& matrix, const Float8& type, bool plain, bool transposed,
                            Emitter& e) {
  const DType dtype = *DType::Named(type.dtype);
  std::vector<TensorType> types;
  const auto add = [&](DType element, Shape shape) {
    types.emplace_back().dtype = element;
    types.back().shape = std::move(shape);
  };
  if (plain) add(dtype, {matrix.rows, matrix.columns});
  if (transposed) add(dtype, {matrix.columns, matrix.rows});
  add(DType::kFloat32, {});
  return e.Compiled(types, [&] {
    const Value wide = e.Op("to.dtype", {matrix.value, DType::kFloat32});
    // One more element keeps the scale above 0, also for a share without rows.
    const Value sizes = e.Op(
        "constant_pad_nd", {e.Op("flatten.using_ints", {e.Op("abs", {wide})}), Shape{0, 1}, 1e-12});
    const Value scale = e.Op("div.Scalar", {e.Op("amax", {sizes}), type.largest});
    const Value narrow = e.Op(
        "to.dtype",
        {e.Op("clamp", {e.Op("div.Tensor", {wide, scale}), -type.largest, type.largest}), dtype});
    std::vector<Value> outputs;
    if (plain) outputs.push_back(e.Op("contiguous", {narrow}));
    if (transposed) outputs.push_back(e.Op("contiguous", {e.Op("t", {narrow})}));
    outputs.push_back(scale);
    return outputs;
  });
}

}  // namespace

Value LinearInFp8(const Call& call, const Parts& /*parts*/, Emitter& e) {
  const Size rows = Elements({call.operands[0].begin(), call.operands[0].end() - 1});
  const int64_t outputs = call.operands[1][0].bound(), inputs = call.operands[1][1].bound();
  const Matrix input{e.Op("flatten.using_ints", {call.Tensor("input"), 0, -2}), rows.bound(),
                     inputs};
  const Matrix weight{call.Tensor("weight"), outputs, inputs};
  const auto product = [&](Value a, Value a_scale, Value b, Value b_scale, const Arg& bias) {
    return e.Op("_scaled_mm",
                {a, e.Op("t", {b}), a_scale, b_scale, bias, {"out_dtype", call.dtype}});
  };
  const Arg none = Argument::None();
  const bool trains_input = call.is_trained[0], trains_weight = call.is_trained[1];
  const bool trains_bias = call.Has("bias") && call.is_trained[2];
  // The kernel sums only over multiples of 16.
  const bool sums_rows = trains_weight && !rows.varies() && rows.bound() % 16 == 0;
  const Quantized x(e.Once(sums_rows ? "fp8 in both layouts" : "fp8", call.Tensor("input"),
                           [&] { return Quantize(input, kPrecise, true, sums_rows, e); }));
  const Quantized w(Quantize(weight, kPrecise, true, false, e));
  Value result = product(x.plain, x.scale, w.plain, w.scale,
                         call.Has("bias") ? Arg(e.Op("detach", {call.Tensor("bias")})) : none);

  std::vector<Value> sources;
  if (trains_input) sources.push_back(input.value);
  if (trains_weight) sources.push_back(weight.value);
  if (trains_bias) sources.push_back(call.Tensor("bias"));
  const auto backward = [&](Value given) {
    std::vector<Value> gradients;
    std::optional<Quantized> g;
    if (trains_input || sums_rows) {
      g.emplace(Quantize({given, input.rows, outputs}, kRanging, trains_input, sums_rows, e));
    }
    if (trains_input) {
      const Quantized turned(Quantize(weight, kPrecise, false, true, e));
      gradients.push_back(product(g->plain, g->scale, turned.transposed, turned.scale, none));
    }
    if (sums_rows) {
      gradients.push_back(product(g->transposed, g->scale, x.transposed, x.scale, none));
    } else if (trains_weight) {
      gradients.push_back(e.Op("mm", {e.Op("t", {given}), input.value}));
    }
    if (trains_bias) gradients.push_back(e.Op("sum.dim_IntList", {given, Shape{0}}));
    return gradients;
  };
  if (!sources.empty()) result = e.WithBackward(result, sources, backward);
  return e.Op("reshape", {result, call.outputs.front()});
}

}  // namespace meshplan
