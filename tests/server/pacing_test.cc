// How a shard weighs unequal replicas, steers their density and deals their rows.
#include "server/round/pacing.h"

#include "server/dealer.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

struct Sender {
  float samples = 0;
  float pace = 0;
  uint32_t steps = 0;  // 0 if it sits the round out.
  float slowness = 0;
};

// Each sender's weight, and then the strongest's dominance.
std::pair<std::vector<float>, float> Weigh(const std::vector<Sender>& all) {
  wire::JobSpec spec;
  spec.set_world_size(static_cast<uint32_t>(all.size()));
  spec.add_servers();
  spec.add_tensors()->set_size(100);
  spec.set_density(0.1);
  spec.set_wire(wire::VALUE_TYPE_FP32);
  spec.mutable_replication()->set_own_pace(true);
  const JobShape shape("job", spec);
  Senders senders(shape);
  for (uint32_t rank = 0; const Sender& each : all) {
    wire::Header header;
    header.set_idle(each.steps == 0);
    header.mutable_effort()->set_samples(each.samples);
    header.mutable_effort()->set_pace(each.pace);
    header.mutable_effort()->set_steps(each.steps);
    header.mutable_effort()->set_slowness(each.slowness);
    senders.Add(rank++, header);
  }
  std::vector<float> weights;
  for (const Term& term : senders.terms()) weights.push_back(term.weight);
  return {weights, senders.dominance()};
}

std::vector<float> WeightsOf(const std::vector<Sender>& all) { return Weigh(all).first; }

TEST(Senders, TheDivisorIsTheJobsWorkAlsoWhenSomeSitOut) {
  EXPECT_THAT(WeightsOf({{0, 2, 2}, {0, 1, 1}, {0, 0.5, 0}, {0, 0.5, 0}}), ElementsAre(0.5, 0.5));
}

TEST(Senders, WorkersThatComeBackAtOnceDoNotLengthenTheStep) {
  EXPECT_THAT(WeightsOf({{0, 2, 2}, {0, 0, 2}, {0, 0, 2}, {0, 0, 2}}), testing::Each(0.25));
}

TEST(Senders, SmallBatchesCountLessAndLargeOnesNoMoreThanTheStrongestWorkers) {
  EXPECT_THAT(WeightsOf({{60, 2, 2}, {4, 2, 2}}), Pointwise(FloatNear(1e-6F), {0.9375, 0.0625}));
  EXPECT_THAT(WeightsOf({{8, 8, 4}, {32, 1, 1}}), ElementsAre(0.8F, 0.8F));
}

TEST(Senders, OnlyAVerySlowWorkerCountsLessForItsSpeed) {
  EXPECT_THAT(WeightsOf({{0, 4, 4, 1}, {0, 1, 1, 4}}), ElementsAre(0.8F, 0.8F));
  const std::vector<float> weights = WeightsOf({{0, 8, 8, 1}, {0, 1, 1, 8}});
  EXPECT_FLOAT_EQ(weights[1], weights[0] / 4);
}

TEST(Senders, TheStrongestDominatesUntilTheOthersAddAsMuch) {
  EXPECT_EQ(Weigh({{0, 2, 2}}).second, 1);
  EXPECT_EQ(Weigh({{16, 2, 2}, {6, 2, 2}}).second, 0.75);
  EXPECT_EQ(Weigh({{0, 2, 2}, {0, 1, 1}, {0, 1, 0}}).second, 0);
}

TEST(Senders, FiguresThatMakeNoSenseCountAsNotGiven) {
  EXPECT_THAT(WeightsOf({{NAN, INFINITY, 2, NAN}, {-1, NAN, 2, -1}}), ElementsAre(0.5, 0.5));
}

TEST(NextDensity, FallsAtOnceRisesByStepsAndIgnoresNoise) {
  EXPECT_EQ(NextDensity(0.2, 0.02, 0.25), 0.02);
  EXPECT_EQ(NextDensity(0.02, 1, 0.25), 0.08);
  EXPECT_EQ(NextDensity(0.24, 1, 0.25), 0.25);
  EXPECT_EQ(NextDensity(0.1, 1e-9, 0.25), kMinSteeredDensity);
  for (const double affordable : {0.0, 0.09, 0.12}) EXPECT_EQ(NextDensity(0.1, affordable, 1), 0.1);
}

TEST(Dealer, RepeatsAnAnswerAndGoesOnFromWhatAWorkerKnows) {
  Dealer dealer;
  const auto first_row = [&](uint64_t worker, uint64_t serial, uint64_t known) {
    wire::Rows request;
    request.set_serial(serial);
    request.set_count(10);
    request.set_dealt(known);
    return dealer.Deal(worker, request).header.rows().dealt();
  };
  EXPECT_EQ(first_row(1, 1, 0), 0U);
  EXPECT_EQ(first_row(2, 1, 0), 10U);
  EXPECT_EQ(first_row(1, 1, 0), 0U);
  EXPECT_EQ(first_row(1, 2, 500), 500U);
  EXPECT_EQ(first_row(2, 2, 20), 510U);
}

}  // namespace
}  // namespace thresher::test
