// A linear layer whose three products run in float8, by torchao's default recipe. Each operand is
// scaled so that its largest element is the type's largest number. Activations and weights have
// four bits of exponent, and gradients five. A device scales what it multiplies, by itself.
//
// Layers that read one input share its quantized copies, and save one of those in its place.

#include <limits>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/tuning.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

struct Float8 {
  std::string_view dtype;
  double largest;
};

constexpr Float8 kPrecise{"float8_e4m3fn", 448}, kRanging{"float8_e5m2", 57344};

constexpr double kLeastElement = 1e-12;  // It keeps a scale above 0.
constexpr int64_t kRowAlignment = 16;    // The kernel sums only over multiples of this.
constexpr std::string_view kInOneLayout = "fp8", kInBothLayouts = "fp8 in both layouts",
                           kFromGroup = "fp8 from its group";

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

Value Narrowed(Value wide, Value scale, const Float8& type, Emitter& e) {
  const Value scaled = e.Op("div.Tensor", {wide, scale});
  return e.Op("to.dtype",
              {e.Op("clamp", {scaled, -type.largest, type.largest}), *DType::Named(type.dtype)});
}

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
    // One more element gives a share without rows a scale too.
    const Value sizes = e.Op("constant_pad_nd", {e.Op("flatten.using_ints", {e.Op("abs", {wide})}),
                                                 Shape{0, 1}, kLeastElement});
    const Value scale = e.Op("div.Scalar", {e.Op("amax", {sizes}), type.largest});
    const Value narrow = Narrowed(wide, scale, type, e);
    std::vector<Value> outputs;
    if (plain) outputs.push_back(e.Op("contiguous", {narrow}));
    if (transposed) outputs.push_back(e.Op("contiguous", {e.Op("t", {narrow})}));
    outputs.push_back(scale);
    return outputs;
  });
}

Value Transposed(Value plain, Shape turned, Emitter& e) {
  return e
      .Compiled({{*DType::Named(kPrecise.dtype), std::move(turned)}},
                [&] { return std::vector{e.Op("contiguous", {e.Op("t", {plain})})}; })
      .front();
}

std::vector<Value> FromGroup(Value weight, Emitter& e) {
  return e.Once(kFromGroup, weight, [&] {
    const Value plain = e.Op("meshplan::gathered_fp8", {weight}, 2);
    return std::vector<Value>{plain, {plain.id + 1}};
  });
}

}  // namespace

void ShareFp8Weight(Value weight, Emitter& e) { FromGroup(weight, e); }

Value WidenedFp8Weight(Value weight, DType dtype, Emitter& e) {
  const Quantized w(FromGroup(weight, e));
  return e.Op("mul.Tensor", {e.Op("to.dtype", {w.plain, dtype}), w.scale});
}

bool GathersInFp8(const TensorType& own, const Collective& collective) {
  const int64_t elements = own.elements() * collective.size;
  return collective.forward == CollectiveKind::kAllGather && !Elements(own.dimensions()).varies() &&
         collective.source.dim + 1 < own.rank() && elements >= kTuning.min_fp8_gather_elements &&
         elements / own.shape.back() % kRowAlignment == 0;
}

// The devices first agree on the largest element, so the numbers are those of a gather in 16 bits.
Value GatheredInFp8(Value part, const TensorType& own, const Collective& gather, bool trains_weight,
                    Emitter& e) {
  Collective omitted = gather, of_bytes = gather;
  omitted.forward = CollectiveKind::kOmit;
  of_bytes.backward = CollectiveKind::kIdentity;
  const Collective of_numbers = {gather.axes, gather.size, CollectiveKind::kAllGather};
  const Value detached = e.Op("detach", {part});
  const Value own_largest =
      e.Op("linalg_vector_norm", {detached, std::numeric_limits<double>::infinity()});
  const Value all = e.Exchange(e.Op("unsqueeze", {own_largest, 0}), of_numbers);
  const Value largest = e.Op("to.dtype", {e.Op("amax", {all}), DType::kFloat32});
  const Value scale =
      e.Op("div.Scalar", {e.Op("clamp_min", {largest, kLeastElement}), kPrecise.largest});
  const DType dtype = *DType::Named(kPrecise.dtype);
  const Value narrow =
      e.Compiled({{dtype, own.shape}}, [&] {
         const Value wide = e.Op("to.dtype", {detached, DType::kFloat32});
         return std::vector{e.Op("contiguous", {Narrowed(wide, scale, kPrecise, e)})};
       }).front();
  const Value whole = e.Exchange(part, omitted);
  const Value plain = e.Op("flatten.using_ints", {e.Exchange(narrow, of_bytes), 0, -2});
  e.Once(kInOneLayout, whole, [&] { return std::vector{plain, scale}; });
  if (!trains_weight) return whole;
  const Shape turned = {own.shape.back(), own.elements() * gather.size / own.shape.back()};
  const Value transposed = Transposed(plain, turned, e);
  e.Once(kInBothLayouts, whole, [&] { return std::vector{plain, transposed, scale}; });
  return whole;
}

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
  const bool sums_rows = trains_weight && !rows.varies() && rows.bound() % kRowAlignment == 0;
  const Quantized x(e.Once(sums_rows ? kInBothLayouts : kInOneLayout, call.Tensor("input"),
                           [&] { return Quantize(input, kPrecise, true, sums_rows, e); }));
  const std::vector<Value> gathered = e.Known(kFromGroup, weight.value);
  const auto quantize = [&] { return Quantize(weight, kPrecise, true, false, e); };
  const Quantized w(gathered.empty() ? e.Once(kInOneLayout, weight.value, quantize) : gathered);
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
      const Quantized turned(gathered.empty()
                                 ? Quantize(weight, kPrecise, false, true, e)
                                 : std::vector{Transposed(w.plain, {inputs, outputs}, e), w.scale});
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
