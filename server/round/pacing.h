// What the lead shard makes of the times that replicas report: the job's pace, and its density.
#pragma once

#include <span>
#include <vector>

#include "common/job/job_spec.h"
#include "common/wire/message.h"
#include "server/round/senders.h"

namespace thresher {

// The density after `present`, if the slowest link affords `affordable`, or 0 if none has said.
double NextDensity(double present, double affordable, double highest);

// From each rank's Values, adds to their joint status what Pacing and Suspicion say.
void JoinPacing(const JobShape& shape, std::span<const Message> parts, const Senders& senders,
                wire::ReplicaStatus& all);

// For the ranks that are shown, without their hosts.
std::vector<wire::MemberFigures> FiguresOf(std::span<const Message> parts, const Senders& senders);

}  // namespace thresher
