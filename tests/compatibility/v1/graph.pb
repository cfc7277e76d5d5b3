2.13.0$
model.0.weight
float32€@(!
model.0.bias
float32€(%
model.2.weight
float32€€(!
model.2.bias
float32€($
model.4.weight
float32€( 
model.4.bias
float32(
arg0
float32€@20
arg1
int64€21"H
linearaten.linear"arg0"model.0.weight"model.0.bias2model.0"$
gelu	aten.gelu"linear2model.1"J
linear_1aten.linear"gelu"model.2.weight"model.2.bias2model.2"(
gelu_1	aten.gelu"
linear_12model.3"L
linear_2aten.linear"gelu_1"model.4.weight"model.4.bias2model.4"A
cross_entropy_lossaten.cross_entropy_loss"
linear_2"arg1*cross_entropy_loss