// nntrainer's names for optimizers and schedules.
#pragma once

#include "api/common.h"
#include "model/optimizer.h"

namespace ml::train {

using trestle::createLearningRateScheduler;
using trestle::createOptimizer;
using trestle::LearningRateScheduler;
using trestle::Optimizer;

enum OptimizerType : int {
  ADAM = ML_TRAIN_OPTIMIZER_TYPE_ADAM,
  SGD = ML_TRAIN_OPTIMIZER_TYPE_SGD,
  ADAMW = ML_TRAIN_OPTIMIZER_TYPE_ADAMW,
  UNKNOWN = ML_TRAIN_OPTIMIZER_TYPE_UNKNOWN,
};

enum LearningRateSchedulerType : int {
  CONSTANT = ML_TRAIN_LR_SCHEDULER_TYPE_CONSTANT,
  EXPONENTIAL = ML_TRAIN_LR_SCHEDULER_TYPE_EXPONENTIAL,
  STEP = ML_TRAIN_LR_SCHEDULER_TYPE_STEP,
  COSINE = ML_TRAIN_LR_SCHEDULER_TYPE_COSINE,
};

std::unique_ptr<Optimizer> createOptimizer(OptimizerType type,
                                           const std::vector<std::string>& properties = {});
std::unique_ptr<LearningRateScheduler> createLearningRateScheduler(
    LearningRateSchedulerType type, const std::vector<std::string>& properties = {});

namespace optimizer {

TRESTLE_SHORTHAND(Adam, createOptimizer(OptimizerType::ADAM, properties))
TRESTLE_SHORTHAND(SGD, createOptimizer(OptimizerType::SGD, properties))
TRESTLE_SHORTHAND(AdamW, createOptimizer(OptimizerType::ADAMW, properties))

namespace learning_rate {

TRESTLE_SHORTHAND(Constant, createLearningRateScheduler(CONSTANT, properties))
TRESTLE_SHORTHAND(Exponential, createLearningRateScheduler(EXPONENTIAL, properties))
TRESTLE_SHORTHAND(Step, createLearningRateScheduler(STEP, properties))
TRESTLE_SHORTHAND(Cosine, createLearningRateScheduler(COSINE, properties))

}  // namespace learning_rate
}  // namespace optimizer
}  // namespace ml::train
