#include <algorithm>
#include <limits>
#include <vector>

#include "server/convert/convert.h"

namespace meshplan {
namespace {

void WriteTypes(const std::vector<TensorType>& types,
                google::protobuf::RepeatedPtrField<v1::TensorType>& protos) {
  for (const TensorType& type : types) protos.Add(ToProto(type));
}

void WriteMemoryCost(const MemoryCost& cost, v1::MemoryCost& proto) {
  proto.set_activation(cost.activation);
  proto.set_parameter(cost.parameter);
  proto.set_temp(cost.temp);
  proto.set_buffer(cost.buffer);
}

void WriteElementwiseCost(const ElementwiseCost& cost, v1::ElementwiseCost& proto) {
  WriteMemoryCost(cost.fwd, *proto.mutable_fwd());
  WriteMemoryCost(cost.bwd, *proto.mutable_bwd());
  WriteMemoryCost(cost.total, *proto.mutable_total());
  proto.set_fwd_flop(cost.fwd_flop);
  proto.set_bwd_flop(cost.bwd_flop);
  WriteTypes(cost.fwd_in, *proto.mutable_fwd_in());
  WriteTypes(cost.fwd_buffer, *proto.mutable_fwd_buffer());
  WriteTypes(cost.fwd_out, *proto.mutable_fwd_out());
}

void WriteMetaInfo(const MetaInfo& info, v1::MetaInfo& proto) {
  proto.set_name(info.name);
  proto.set_op(info.op);
  proto.set_module_path(info.module_path);
  proto.set_origin(EnumToProto<v1::Origin>(info.origin));
  WriteTypes(info.inputs, *proto.mutable_inputs());
  WriteTypes(info.outputs, *proto.mutable_outputs());
  Assign(info.parameters, proto.mutable_parameters());
  Assign(info.buffers, proto.mutable_buffers());
  proto.set_param_size(info.param_size);
  proto.set_buffer_size(info.buffer_size);
  for (bool is_alias : info.is_alias) proto.add_is_alias(is_alias);
  proto.set_saved_size(info.saved_size);
  proto.set_output_size(info.output_size);
  proto.set_temp_size(info.temp_size);
  proto.set_accumulate_size(info.accumulate_size);
  proto.set_backward_size(info.backward_size);
  proto.set_fwd_flop(info.fwd_flop);
  proto.set_bwd_flop(info.bwd_flop);
  proto.set_fwd_time(info.fwd_time);
  proto.set_bwd_time(info.bwd_time);
  proto.set_fwd_workspace(info.fwd_workspace);
  proto.set_bwd_workspace(info.bwd_workspace);
  proto.set_context_end(info.context_end);
  if (info.elementwise_cost) {
    WriteElementwiseCost(*info.elementwise_cost, *proto.mutable_elementwise_cost());
  }
}

void WriteTotals(const Totals& totals, v1::Totals& proto) {
  proto.set_parameter_bytes(totals.parameter_bytes);
  proto.set_buffer_bytes(totals.buffer_bytes);
  proto.set_saved_bytes(totals.saved_bytes);
  proto.set_peak_bytes(totals.peak_bytes);
  int64_t unit = 1;
  while (std::max(totals.fwd_flop, totals.bwd_flop) / unit > std::numeric_limits<int64_t>::max())
    unit *= 1000;
  if (unit > 1) proto.set_flop_unit(unit);
  const auto in_units = [unit](absl::int128 flop) { return static_cast<int64_t>(flop / unit); };
  proto.set_fwd_flop(in_units(totals.fwd_flop));
  proto.set_bwd_flop(in_units(totals.bwd_flop));
  proto.set_fwd_matmul_flop(in_units(totals.fwd_matmul_flop));
  proto.set_bwd_matmul_flop(in_units(totals.bwd_matmul_flop));
}

}  // namespace

v1::Analysis ToProto(const Analysis& analysis) {
  v1::Analysis proto;
  for (const MetaInfo& info : analysis.nodes) WriteMetaInfo(info, *proto.add_nodes());
  for (const SavedStorage& storage : analysis.context) {
    v1::SavedStorage& saved = *proto.add_context();
    saved.set_value(storage.value);
    saved.set_bytes(storage.bytes);
  }
  proto.mutable_parameter_sizes()->insert(analysis.parameter_sizes.begin(),
                                          analysis.parameter_sizes.end());
  WriteTotals(analysis.totals, *proto.mutable_totals());
  return proto;
}

}  // namespace meshplan
