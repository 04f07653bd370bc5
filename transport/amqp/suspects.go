package amqp

import (
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/transport/driver"
)

// trialPatience is how long a stream's other messages wait for a suspect to be
// alone, and then for it to be settled. A handler may keep some Pending until
// more arrive.
const trialPatience = 5 * time.Second

// A trial finds the message that keeps killing its consumer. The broker counts
// a loss against every prefetched message alike, so those that come back often
// are moved to a queue of suspects, and taken from it one at a time.
type trial struct {
	pending  bool  // the queue of suspects may not be empty
	suspect  *held // the one that is out
	holding  bool  // other messages go to waiting
	waiting  []*held
	patience *time.Timer
	overdue  bool // the next suspect goes out even if it is not alone
}

// returnsOf is how often a quorum queue has had d back. On a first delivery
// the headers are whatever the publisher wrote. From RabbitMQ 4.3 a consumer
// timeout counts only in the second.
func returnsOf(d *amqp091.Delivery) int {
	if !d.Redelivered {
		return 0
	}
	return max(count(d.Headers, "x-delivery-count"), count(d.Headers, "x-acquired-count"))
}

// trySuspect takes the next suspect, if there may be one and its time has come.
func (s *stream) trySuspect() error {
	t := &s.trial
	if !t.pending || t.suspect != nil || s.tag == "" || !s.asked.Load() {
		return nil
	}
	if !t.holding {
		t.holding = true
		t.patience.Reset(trialPatience)
	}
	if s.flushAcks(); len(s.ledger.open) > len(t.waiting) && !t.overdue {
		return nil
	}
	t.overdue = false
	t.patience.Reset(trialPatience)
	if s.out >= s.src.Prefetch {
		return nil
	}
	d, ok, err := s.ch.Get(suspectQueue(s.src.Queue), false)
	if err != nil || !ok {
		t.pending = false
		s.stopHolding()
		return err
	}
	h := &held{Delivery: d, suspect: true}
	s.ledger.add(h)
	if h.losses() >= driver.ConvictAfter {
		s.enqueue(move{held: h, to: toDead, at: time.Now(), reason: driver.PoisonReason})
	} else {
		t.suspect = h
		s.deliver(h)
	}
	return nil
}

// losses is how often h was lost while alone.
func (h *held) losses() int {
	if !h.suspect {
		return 0
	}
	return count(h.Headers, headerLosses) + returnsOf(&h.Delivery)
}

func (s *stream) losePatience() {
	if s.trial.suspect != nil {
		s.stopHolding()
	} else {
		s.trial.overdue = true
	}
}

func (s *stream) stopHolding() {
	t := &s.trial
	for _, h := range t.waiting {
		s.deliver(h)
	}
	t.holding, t.waiting, t.overdue = false, nil, false
	t.patience.Stop()
}

// handBackSuspect publishes an unsettled suspect anew, since the broker would
// count its return as a loss.
func (s *stream) handBackSuspect() {
	if h := s.trial.suspect; h != nil {
		s.trial.suspect, h.out = nil, false
		s.enqueue(move{held: h, to: toSuspects})
	}
}
