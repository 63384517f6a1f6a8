// All of the tensor library; docs/tensors.md is its manual.
#pragma once

#include "engine/pool.h"
#include "engine/queue.h"
#include "graph/error.h"
#include "graph/ops/index.h"
#include "graph/ops/math.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scan.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "graph/ops/sort.h"
#include "tensor/autograd.h"
#include "tensor/compile.h"
#include "tensor/create.h"
#include "tensor/indexing.h"
