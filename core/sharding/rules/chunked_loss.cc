// The implementations of a linear layer's cross entropy. None holds more than a chunk of the logits
// in float32. Each chunk passes through two steps:
//
//     errors      logits = input @ weight.T, the loss, and softmax(logits) - one_hot(target)
//     products    the errors times the weight and times the input, which are the gradients
//
// The gradient of a summed loss is one number, so both steps run in forward, and backward only
// scales their results. Otherwise the products must wait for each row's gradient. Then backward
// either finds the errors saved, or computes them again.
//
// Eager code finds the errors in few passes by writing in place. Compiled code reads the logits
// twice, and makes nothing of their size but the errors.

#include <algorithm>
#include <vector>

#include "core/base/tuning.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// At most as many as the implementation says. They are about equal, in multiples of 16.
int64_t ChunkRows(const Call& call) {
  const auto divided = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
  const int64_t all = std::max<int64_t>(Elements(call.operands[2]).bound(), 1);
  const int64_t most = call.implementation.MostRows(all);
  return std::min(all, 16 * divided(divided(all, divided(all, most)), 16));
}

// What belongs to each row is a column here, of shape (rows, 1).
class ChunkedLoss {
 public:
  ChunkedLoss(const Call& call, const Parts& parts, Emitter& emitter)
      : call_(call),
        parts_(parts),
        e_(emitter),
        input_(e_.Op("flatten.using_ints", {call.Tensor("input"), 0, -2})),
        classes_(Column(call.Tensor("target"))),
        shares_(Column(call.Tensor("shares"))) {
    if (parts.count() == 1) return;
    // As on one device, a target beyond the classes is an error.
    shares_ = e_.Op("gather", {e_.Op("expand", {shares_, Shape{-1, all_classes_}}), 1, classes_});
    const OwnIndices own(classes_, own_classes_, parts, e_);
    classes_ = own.local;
    foreign_ = own.foreign;
  }

  Value Emit() {
    const bool sums = call_.Bool("sums");
    const auto reduced = [&](Value losses) {
      return sums ? e_.Op("sum", {losses}) : e_.Op("reshape_as", {losses, call_.Tensor("target")});
    };
    const auto errors_of_chunk = [&] { return Errors(Forward()); };
    if (Sources().empty()) return reduced(Losses({}, [](const Chunk&) {}));

    if (call_.implementation.recomputes) {
      return reduced(e_.WithBackward(Losses({}, [](const Chunk&) {}), Sources(), [&](Value given) {
        return Backward(given, Rows(), errors_of_chunk);
      }));
    }
    if (!sums) {
      const Value like = e_.Op("expand", {shares_, Shape{-1, own_classes_}});
      const Value errors = Contiguous("empty_like", like, narrow_);
      const Value losses =
          Losses({errors}, [&](const Chunk& chunk) { e_.Op("copy_", {errors, Errors(chunk)}); });
      return reduced(e_.WithBackward(losses, Sources(), [&](Value given) {
        return Backward(given, {errors, input_}, [&] { return errors; });
      }));
    }
    const Gradients gradients = NewGradients(shares_);
    const Value losses = Losses(gradients.Rows(),
                                [&](const Chunk& chunk) { AddProducts(Errors(chunk), gradients); });
    return e_.WithBackward(reduced(losses), Sources(), [&](Value given) {
      // A tensor without dimensions would be rounded to the gradients' dtype.
      const Value scale = e_.Op("reshape", {given, Shape{1}});
      std::vector<Value> scaled = gradients.All();
      for (Value& each : scaled) each = e_.Op("mul_.Tensor", {each, scale});
      return scaled;
    });
  }

 private:
  struct Chunk {
    Value logits;               // As the linear layer gives them.
    std::optional<Value> tanh;  // Of a soft cap.
    // The probabilities are `exp(scores)`, or with split classes `scores * factors`.
    Value scores;
    std::optional<Value> factors;
    std::optional<Value> total;   // Compiled code has only this, the log-sum of a row's scores.
    Value of_target;              // Its log-probability.
    std::optional<Value> of_all;  // With label smoothing, the sum of those of the device's classes.
  };

  // Of the operands that are trained.
  struct Gradients {
    Value scales;  // Of each row's errors.
    std::optional<Value> input, weight, bias;

    std::vector<Value> Rows() const { return Given({scales, input}); }
    std::vector<Value> All() const { return Given({input, weight, bias}); }
  };

  static std::vector<Value> Given(std::initializer_list<std::optional<Value>> values) {
    std::vector<Value> given;
    for (const std::optional<Value>& value : values) {
      if (value) given.push_back(*value);
    }
    return given;
  }

  bool Trains(size_t operand) const {
    return operand < call_.is_trained.size() && call_.is_trained[operand];
  }

  std::vector<Value> Sources() const {
    std::vector<Value> sources;
    if (Trains(kInput)) sources.push_back(input_);
    if (Trains(kWeight)) sources.push_back(weight_);
    if (Trains(kBias)) sources.push_back(call_.Tensor("bias"));
    return sources;
  }

  // What `Forward` reads a chunk of.
  std::vector<Value> Rows() const { return Given({input_, classes_, foreign_}); }

  Value Column(Value value) { return e_.Op("reshape", {value, Shape{-1, 1}}); }

  Value Contiguous(std::string_view op, Value like, DType dtype) {
    return e_.Op(op,
                 {like, {"dtype", dtype}, {"memory_format", Argument::MemoryFormat::kContiguous}});
  }

  Value Loop(std::vector<Value> rows, const std::vector<Value>& more,
             absl::FunctionRef<Value()> body) {
    rows.insert(rows.end(), more.begin(), more.end());
    return e_.ForChunks(rows, chunk_rows_, body);
  }

  Value RowSums(Value value) {
    return e_.Op("sum.dim_IntList", {value, Shape{1}, /*keepdim=*/true});
  }

  // From the logits to what the softmax is taken of. `tanh` gets that of a soft cap.
  Value Scores(Value logits, std::optional<Value>& tanh) {
    const bool in_place = !call_.implementation.compiles;
    Value scores = e_.Op("to.dtype", {logits, wide_});
    if (scale_ != 1) scores = e_.Op(in_place ? "mul_.Scalar" : "mul.Scalar", {scores, scale_});
    if (!call_.Has("cap")) return scores;
    tanh = e_.Op(in_place ? "tanh_" : "tanh", {scores});
    return e_.Op("mul.Scalar", {*tanh, call_.Real("cap")});
  }

  // The log-sum of all devices' own. This one number for each row is all that they exchange.
  Value Total(Value own) {
    if (!foreign_) return own;
    const Value totals = e_.Convert(own, parts_.Placed(AxisPlacement::kShard, 1),
                                    parts_.Placed(AxisPlacement::kReplicate), parts_.mesh,
                                    /*has_gradient=*/false);
    return e_.Op("logsumexp", {totals, Shape{1}, /*keepdim=*/true});
  }

  TensorType TypeOfChunk(DType dtype, int64_t columns) const {
    TensorType type;
    type.dtype = dtype;
    type.shape = {chunk_rows_, columns};
    return type;
  }

  void CompileForward(Chunk& chunk) {
    const std::vector<Value> found =
        e_.Compiled(std::vector(smoothing_ > 0 ? 3 : 2, TypeOfChunk(wide_, 1)), [&] {
          std::optional<Value> tanh;
          const Value scores = Scores(chunk.logits, tanh);
          std::vector columns = {e_.Op("logsumexp", {scores, Shape{1}, /*keepdim=*/true}),
                                 e_.Op("gather", {scores, 1, classes_})};
          if (smoothing_ > 0) columns.push_back(RowSums(scores));
          return columns;
        });
    chunk.total = Total(found[0]);
    chunk.of_target = e_.Op("sub.Tensor", {found[1], *chunk.total});
    if (smoothing_ == 0) return;
    chunk.of_all = e_.Op("sub.Tensor", {found[2], *chunk.total, {"alpha", own_classes_}});
  }

  Value CompileErrors(const Chunk& chunk) {
    return e_
        .Compiled(
            {TypeOfChunk(narrow_, own_classes_)},
            [&] {
              std::optional<Value> tanh;
              Value errors =
                  e_.Op("exp", {e_.Op("sub.Tensor", {Scores(chunk.logits, tanh), *chunk.total})});
              const Value all = e_.Op("arange", {own_classes_, {"device", Argument::Device()}});
              Value hits = e_.Op("eq.Tensor", {all, classes_});
              if (foreign_) hits = e_.Op("logical_and", {hits, e_.Op("logical_not", {*foreign_})});
              errors = e_.Op("where.self",
                             {hits, e_.Op("sub.Scalar", {errors, 1 - smoothing_}), errors});
              if (smoothing_ > 0) errors = e_.Op("sub.Scalar", {errors, smoothing_ / all_classes_});
              if (tanh)
                errors =
                    e_.Op("addcmul", {errors, errors, e_.Op("square", {*tanh}), {"value", -1}});
              return std::vector{e_.Op("to.dtype", {errors, narrow_})};
            })
        .front();
  }

  Chunk Forward() {
    Chunk chunk{e_.Op("linear", {input_, weight_, *call_.node.Find("bias")})};
    if (call_.implementation.compiles) {
      CompileForward(chunk);
      return chunk;
    }
    const Value scores = Scores(chunk.logits, chunk.tanh);
    const Value largest = foreign_ ? e_.Op("amax", {scores, Shape{1}, /*keepdim=*/true}) : Value();
    chunk.scores =
        foreign_ ? e_.Op("sub_.Tensor", {scores, largest}) : e_.Op("log_softmax.int", {scores, 1});
    chunk.of_target = e_.Op("gather", {chunk.scores, 1, classes_});
    if (smoothing_ > 0) chunk.of_all = RowSums(chunk.scores);
    if (foreign_) NormalizeOverDevices(chunk, largest);
    return chunk;
  }

  // So far each row's scores are less their `largest`.
  void NormalizeOverDevices(Chunk& chunk, Value largest) {
    chunk.scores = e_.Op("exp_", {chunk.scores});
    const Value own = e_.Op("add.Tensor", {e_.Op("log", {RowSums(chunk.scores)}), largest});
    const Value shift = e_.Op("sub.Tensor", {largest, Total(own)});
    chunk.factors = e_.Op("exp", {shift});
    chunk.of_target = e_.Op("add.Tensor", {chunk.of_target, shift});
    if (!chunk.of_all) return;
    chunk.of_all = e_.Op("add.Tensor", {*chunk.of_all, shift, {"alpha", own_classes_}});
  }

  // The device's term of each row's loss. `finish` goes on with each chunk, and reads `rows`.
  Value Losses(std::vector<Value> rows, absl::FunctionRef<void(const Chunk&)> finish) {
    const Value terms = Contiguous("empty_like", shares_, wide_);
    rows.insert(rows.begin(), terms);
    const Value filled = Loop(rows, Rows(), [&] {
      const Chunk chunk = Forward();
      Value term = chunk.of_target;
      if (foreign_) term = e_.Op("masked_fill.Scalar", {term, *foreign_, 0});
      if (chunk.of_all) {
        term = e_.Op("add.Tensor", {e_.Op("mul.Scalar", {term, 1 - smoothing_}),
                                    *chunk.of_all,
                                    {"alpha", smoothing_ / all_classes_}});
      }
      const Value written = e_.Op("copy_", {terms, term});
      finish(chunk);
      return written;
    });
    // An ignored row may have an infinite term.
    return e_.Op("masked_fill.Scalar", {e_.Op("mul.Tensor", {filled, e_.Op("neg", {shares_})}),
                                        e_.Op("eq.Scalar", {shares_, 0}), 0});
  }

  // In the linear layer's dtype. It overwrites the chunk.
  Value Errors(const Chunk& chunk) {
    if (chunk.total) return CompileErrors(chunk);
    Value at_target = e_.Op("exp", {chunk.of_target});
    const Value missed = e_.Op("sub.Scalar", {at_target, 1 - smoothing_});
    at_target = foreign_ ? e_.Op("where.self", {*foreign_, at_target, missed}) : missed;
    // A softmax computes in float32 whatever it reads, so this rounds once, and moves fewer bytes.
    if (narrow_ != wide_ && scale_ == 1 && !chunk.tanh && !foreign_ && smoothing_ == 0) {
      return e_.Op("scatter_.src", {e_.Op("softmax.int", {chunk.logits, 1}), 1, classes_,
                                    e_.Op("to.dtype", {at_target, narrow_})});
    }
    Value errors = chunk.factors ? e_.Op("mul_.Tensor", {chunk.scores, *chunk.factors})
                                 : e_.Op("exp_", {chunk.scores});
    errors = e_.Op("scatter_.src", {errors, 1, classes_, at_target});
    if (smoothing_ > 0) errors = e_.Op("sub_.Scalar", {errors, smoothing_ / all_classes_});
    if (chunk.tanh) {
      errors = e_.Op("addcmul_", {errors, errors, e_.Op("square_", {*chunk.tanh}), {"value", -1}});
    }
    return e_.Op("to.dtype", {errors, narrow_});
  }

  // `of_losses` is the gradient of each row's loss, with its share.
  Gradients NewGradients(Value of_losses) {
    const double slope = scale_ * (call_.Has("cap") ? call_.Real("cap") : 1);
    Gradients gradients{slope == 1 ? of_losses : e_.Op("mul.Scalar", {of_losses, slope})};
    if (Trains(kInput)) gradients.input = Contiguous("empty_like", input_, narrow_);
    if (Trains(kWeight)) gradients.weight = e_.Op("zeros_like", {weight_});
    if (Trains(kBias)) gradients.bias = e_.Op("zeros_like", {call_.Tensor("bias")});
    return gradients;
  }

  // The scales are applied to the input's width, and not to all classes. Returns the last write.
  Value AddProducts(Value errors, const Gradients& to) {
    const auto narrowed = [&](Value value) { return e_.Op("to.dtype", {value, narrow_}); };
    if (to.input) {
      e_.Op("copy_", {*to.input, e_.Op("mul.Tensor", {e_.Op("mm", {errors, weight_}), to.scales})});
    }
    if (to.weight) {
      const Value scaled = narrowed(e_.Op("mul.Tensor", {input_, to.scales}));
      e_.Op("addmm_", {*to.weight, e_.Op("t", {errors}), scaled});
    }
    if (to.bias) {
      const Value scales = narrowed(e_.Op("squeeze.dim", {to.scales, 1}));
      e_.Op("addmv_", {*to.bias, e_.Op("t", {errors}), scales});
    }
    return {e_.last().outputs.front()};
  }

  // `errors` gives a chunk's, and reads `rows`.
  std::vector<Value> Backward(Value given, const std::vector<Value>& rows,
                              absl::FunctionRef<Value()> errors) {
    const Gradients gradients = NewGradients(e_.Op("mul.Tensor", {given, shares_}));
    Loop(gradients.Rows(), rows, [&] { return AddProducts(errors(), gradients); });
    return gradients.All();
  }

  enum Operand { kInput, kWeight, kTarget, kShares, kBias };

  const Call& call_;
  const Parts& parts_;
  Emitter& e_;
  const DType narrow_ = call_.operand_dtypes.front(), wide_ = call_.dtype;
  const double scale_ = call_.Real("scale"), smoothing_ = call_.Real("label_smoothing");
  const int64_t own_classes_ = call_.operands[kWeight].front().bound();
  const int64_t all_classes_ = own_classes_ * parts_.count();
  const int64_t chunk_rows_ = ChunkRows(call_);
  const Value weight_ = call_.Tensor("weight"), input_;
  Value classes_;  // Among the device's own.
  Value shares_;
  std::optional<Value> foreign_;  // Where the target is another device's.
};

Value LossInChunks(const Call& call, const Parts& parts, Emitter& e) {
  return ChunkedLoss(call, parts, e).Emit();
}

}  // namespace

std::optional<Rule> ChunkedLossRule(const Call& call) {
  const bool sums = call.Bool("sums");
  std::optional<Rule> rule =
      Einsum(call, sums ? "... _, n _, ..., ..., n ->" : "... _, n _, ..., ..., n -> ...");
  if (!rule || call.operands[1].front().varies()) return std::nullopt;
  rule->Lower(rule->operands[1].front(), nullptr);  // Each implementation takes split classes.
  rule->implementations.clear();
  for (const int64_t rows : kTuning.chunk_rows) {
    for (const bool recomputes : {false, true}) {
      if (recomputes && sums) continue;
      rule->implementations.emplace_back(Implementation{.name = "chunked_loss",
                                                        .emit = LossInChunks,
                                                        .chunk_rows = rows,
                                                        .recomputes = recomputes,
                                                        .compiles = call.node.compiles});
    }
  }
  return rule;
}

}  // namespace meshplan
