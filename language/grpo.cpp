#include "language/grpo.h"

#include <numeric>

#include "data/hash.h"
#include "graph/ops/classes.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "model/saver.h"
#include "model/stepper.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

/// One batch of answers, in the order of a step's inputs. Each is [B, 1, 1, T].
struct Episodes {
  Episodes(int64_t count, int64_t length)
      : ids(DType::f32, {count, 1, 1, length}),
        labels(ids.shape(), std::vector<int64_t>(ids.count(), -1)),
        advantages(ids),
        sampled(ids),
        reference(ids) {}

  void set(int64_t row, const Tokens& prompt, const Tokens& answer, double advantage) {
    const int64_t first = row * ids.shape()[3];
    std::ranges::copy(prompt, ids.values<float>().begin() + first);
    for (int64_t i = 0, place = first + std::ssize(prompt) - 1; i < std::ssize(answer); ++i, ++place) {
      if (i > 0) ids.values<float>()[place] = static_cast<float>(answer[i - 1]);
      labels.values<int64_t>()[place] = answer[i];
      advantages.values<float>()[place] = static_cast<float>(advantage);
    }
  }

  Batch batch() const {
    return {ids.shape()[0],
            false,
            {ids.bytes(), labels.bytes(), advantages.bytes(), sampled.bytes(), reference.bytes()}};
  }

  Array ids;
  /// The next token, or -1 where that is no part of the answer.
  Array labels;
  Array advantages;
  /// The labels' log-probabilities when they were sampled, and under the reference model.
  Array sampled;
  Array reference;
};

Tensor logProbabilities(const LanguageModel& language, const Trace& trace, const Tensor& labels,
                        double temperature) {
  const Tensor scores = language.scores(trace) * (1 / temperature);
  return reshape(-classEntropy(scores, reshape(labels, {-1, 1})), labels.shape());
}

/// Gives the log-probabilities of a batch's labels, with the weights as they are.
class Scorer {
 public:
  Scorer(const LanguageModel& language, const Dims& shape, double temperature)
      : plan_(language.model().runner().runtime, program(language, shape, temperature)) {}

  Array operator()(const Episodes& episodes) {
    plan_.feed(std::array{episodes.ids.bytes(), episodes.labels.bytes()});
    plan_.run();
    return fetch(plan_, 0, episodes.ids.type());
  }

 private:
  static Program program(const LanguageModel& language, const Dims& shape, double temperature) {
    Network& network = language.model().runner().network;
    const SiteScope scope(network.home());
    const Tensors in{placeholder({DType::f32, shape}), placeholder({DType::i64, shape})};
    return {in, {logProbabilities(language, network.trace({in[0]}, false), in[1], temperature)}};
  }

  Plan plan_;
};

/// The mean over the answers' tokens of -min(r A, clip(r) A) + penalty (q - log q - 1), where r is the
/// token's probability over what it was when sampled, and q the reference's over it.
OwnLoss lossFor(const LanguageModel& language, const GrpoSettings& settings) {
  const auto write = [&](Program& program, const Trace& trace) -> OwnLoss::Mean {
    const auto input = [&](DType dtype) {
      return program.inputs.emplace_back(placeholder({dtype, trace.inputs[0].shape()}));
    };
    const Tensor labels = input(DType::i64);
    const Tensor advantages = input(DType::f32);
    const Tensor sampled = input(DType::f32);
    const Tensor reference = input(DType::f32);
    const Tensor now = logProbabilities(language, trace, labels, settings.temperature);
    // Outside the answers every operand is 0, and so is the term.
    const auto term = [&](Scalar now, Scalar sampled, Scalar reference, Scalar advantage) {
      const Scalar ratio = exp(now - sampled);
      const Scalar gain =
          advantage * select(advantage > 0, select(ratio > 1 + settings.clip, 1 + settings.clip, ratio),
                             select(ratio < 1 - settings.clip, 1 - settings.clip, ratio));
      return settings.klPenalty > 0 ? settings.klPenalty * (expm1(reference - now) - (reference - now)) - gain
                                    : -gain;
    };
    const Tensor rows = sumAll(mapAs(now.type(), [](Scalar label) { return label >= 0; }, labels));
    return {
        sumAll(map(term, now, settings.passes > 1 ? sampled : now.detach(), reference, advantages)) / rows,
        rows};
  };
  return {fmt::format("grpo {} {} {} {} {}", language.tokenizer().size(), settings.temperature,
                      settings.passes > 1, settings.clip, settings.klPenalty),
          write};
}

/// Takes each reward from its group's mean, in units of the group's deviation.
void toAdvantages(std::span<double> group) {
  const auto count = static_cast<double>(group.size());
  const double first = group[0];
  for (double& reward : group) reward -= first;  // So that equal rewards give exactly 0.
  const double mean = std::reduce(group.begin(), group.end()) / count;
  for (double& reward : group) reward -= mean;
  const double deviation =
      std::sqrt(std::inner_product(group.begin(), group.end(), group.begin(), 0.0) / (count - 1));
  for (double& reward : group) reward = deviation > 0 ? reward / deviation : 0;
}

void check(const LanguageModel& language, const std::vector<Tokens>& prompts, const Reward& reward,
           const GrpoSettings& settings) {
  const Model& model = language.model();
  const auto need = [](bool holds, std::string_view what) {
    if (!holds) throw InputError("GRPO needs {}", what);
  };
  need(model.optimizer() != nullptr, "a model with an [optimizer]");
  need(!prompts.empty() && reward, "prompts and a reward function");
  need(settings.rounds >= 0 && settings.passes >= 1 && settings.passes <= TrainingState::historyRows,
       fmt::format("0 rounds or more, and from 1 to {} passes", TrainingState::historyRows));
  need(settings.groupSize >= 2 && *model.batchSize * *model.accumulate % settings.groupSize == 0,
       fmt::format("groups of at least 2 that divide batch_size times accumulate_batches, {}, not of {}",
                   *model.batchSize * *model.accumulate, settings.groupSize));
  need(settings.temperature > 0, "a temperature above 0, or a group's answers would be the same");
  need(settings.clip >= 0 && settings.klPenalty >= 0 && std::isfinite(settings.klPenalty),
       "a clip and a KL penalty that are not negative");
  need(settings.klPenalty == 0 || (settings.reference != nullptr && settings.reference != &model),
       "a second model as the reference of its KL penalty");
  if (const HostScheduler* scheduler = model.optimizer()->hostScheduler()) scheduler->check(false);
  for (size_t i = 0; i < prompts.size(); ++i) {
    need(!prompts[i].empty() && std::ssize(prompts[i]) <= language.context(),
         fmt::format("prompts of 1 to {} tokens, and number {} has {}", language.context(), i,
                     prompts[i].size()));
  }
}

class Run {
 public:
  Run(const LanguageModel& language, const std::vector<Tokens>& prompts, const Reward& reward,
      const GrpoSettings& settings)
      : model_(language.model()),
        prompts_(prompts),
        reward_(reward),
        settings_(settings),
        shape_{*model_.batchSize, 1, 1, language.context()},
        answers_(*model_.batchSize * *model_.accumulate),
        loss_(lossFor(language, settings)),
        generator_(language,
                   {.streams = std::min(answers_, mostStreams),
                    .context = std::min(std::ssize(std::ranges::max(prompts, {}, &Tokens::size)) +
                                            std::clamp<int64_t>(settings.maxTokens, 0, language.context()),
                                        language.context())}) {
    if (settings.passes > 1) sampled_.emplace(language, shape_, settings.temperature);
    if (settings.klPenalty == 0) return;
    const LanguageModel reference(*settings.reference, language.tokenizer());
    if (reference.context() != language.context())
      throw InputError("the reference model's context is {}, and must be {} too", reference.context(),
                       language.context());
    settings.reference->exchangeWeights();
    reference_.emplace(reference, shape_, settings.temperature);
  }

  /// What is drawn depends only on the seed and the round, so a resumed run goes on as it would have.
  GrpoStats train(int64_t round) {
    const auto began = std::chrono::steady_clock::now();
    GrpoStats stats{round + 1};
    const std::vector<Episodes> batches = sample(round, stats);
    Stepper stepper(model_, {Column::of(model_.runner().network.inputFields()[0], Column::Encoding::plain)},
                    true, &loss_);
    for (int64_t pass = 0; pass < settings_.passes; ++pass) {
      for (const Episodes& episodes : batches) stepper.run(episodes.batch());
    }
    const StepStats last = stepper.takeHistory().back();
    model_.exchangeWeights();
    stats.loss = last.loss;
    stats.gradientNorm = last.gradientNorm;
    stats.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    return stats;
  }

 private:
  static constexpr int64_t mostStreams = 256;

  /// Every prompt comes once in each epoch.
  size_t promptAt(int64_t position) {
    const int64_t epoch = position / std::ssize(prompts_);
    if (std::exchange(epoch_, epoch) != epoch) {
      order_.resize(prompts_.size());
      std::iota(order_.begin(), order_.end(), 0);
      const uint64_t key = randomBits(randomBits(*model_.seed, 0), epoch);
      std::ranges::sort(order_, {}, [&](size_t prompt) { return randomBits(key, prompt); });
    }
    return order_[position % order_.size()];
  }

  std::vector<Episodes> sample(int64_t round, GrpoStats& stats) {
    std::vector<size_t> asked;
    std::vector<Request> requests;
    for (int64_t number = round * answers_; number < (round + 1) * answers_; ++number) {
      asked.push_back(promptAt(number / settings_.groupSize));
      const auto seed = static_cast<int64_t>(randomBits(randomBits(*model_.seed, 1), number));
      requests.push_back({prompts_[asked.back()],
                          settings_.maxTokens,
                          {.temperature = settings_.temperature, .seed = seed}});
    }
    const std::vector<Completion> answers = generator_.generateAll(std::move(requests));

    std::vector<double> rewards;
    for (int64_t i = 0; i < answers_; ++i) {
      if (!std::isfinite(rewards.emplace_back(reward_(asked[i], answers[i]))))
        throw InputError("the reward for an answer to prompt {} is {}; it must be finite", asked[i],
                         rewards[i]);
      stats.reward += rewards[i] / static_cast<double>(answers_);
      stats.tokens += static_cast<double>(answers[i].tokens.size()) / static_cast<double>(answers_);
    }
    for (int64_t first = 0; first < answers_; first += settings_.groupSize)
      toAdvantages(std::span(rewards).subspan(first, settings_.groupSize));

    std::vector batches(*model_.accumulate, Episodes(shape_[0], shape_[3]));
    for (int64_t i = 0; i < answers_; ++i)
      batches[i / shape_[0]].set(i % shape_[0], prompts_[asked[i]], answers[i].tokens, rewards[i]);
    for (Episodes& episodes : batches) {
      if (sampled_) episodes.sampled = (*sampled_)(episodes);
      if (reference_) episodes.reference = (*reference_)(episodes);
    }
    return batches;
  }

  Model& model_;
  const std::vector<Tokens>& prompts_;
  const Reward& reward_;
  const GrpoSettings& settings_;
  Dims shape_;
  /// In a round.
  int64_t answers_;
  OwnLoss loss_;
  TextGenerator generator_;
  std::optional<Scorer> sampled_;
  std::optional<Scorer> reference_;
  int64_t epoch_ = -1;
  std::vector<size_t> order_;
};

}  // namespace

std::vector<GrpoStats> trainGrpo(const LanguageModel& language, const std::vector<Tokens>& prompts,
                                 const Reward& reward, const GrpoSettings& settings,
                                 const GrpoCallbacks& callbacks) {
  check(language, prompts, reward, settings);
  Model& model = language.model();
  Runner& runner = model.runner();
  const bool resumes = *model.continueTrain;
  if (resumes && (runner.epoch > 0 || runner.position > 0))
    throw model.continueTrain.error(
        "the loaded run was not GRPO's; leave the key out to start from its weights");
  std::vector<std::filesystem::path> ownFiles;
  if (resumes && model.savePath.has()) ownFiles.push_back(*model.savePath);
  Saver saver(model, ownFiles);
  Run run(language, prompts, reward, settings);
  if (!resumes) runner.restart();
  runner.profile.edit(runner.network.inputFields()[0]).names.tokenizer = toJson(language.tokenizer().spec());

  std::vector<GrpoStats> history;
  for (int64_t round = runner.stepsTaken() / settings.passes; round < settings.rounds; ++round) {
    const GrpoStats& stats = history.emplace_back(run.train(round));
    const bool isFinite = std::isfinite(stats.loss);
    if (isFinite && callbacks.round) callbacks.round(stats);
    const bool ends = stats.round == settings.rounds || (callbacks.stop && callbacks.stop());
    const bool saves =
        ends || (model.saveSteps.has() && stats.round * settings.passes % *model.saveSteps < settings.passes);
    if (!isFinite || (saves && !runner.weightsAreFinite()))
      throw Error(
          "GRPO stopped in round {}: the loss or a weight is NaN or infinite; lower the learning rate",
          stats.round);
    if (saves) saver.save(model.savePath);
    if (ends) break;
  }
  return history;
}

}  // namespace trestle
