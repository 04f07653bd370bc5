package amqp

import (
	"errors"
	"time"
)

const (
	// ackSpacing is how long after one acknowledgement frame the next waits
	// for company. Each costs a quorum queue a write to its log.
	ackSpacing = 4 * time.Millisecond
	// ackBurst is how many acknowledgement frames, with no pause of ackLull,
	// may leave some in the channel (see syncAcks).
	ackBurst = 16
	ackLull  = time.Second
)

// An answering is an acknowledgement that waits until the broker has a reply,
// which went by another socket.
type answering struct {
	tag   uint64
	reply *flight
}

// reject, like flushAcks, fails only on a closed channel, which serve notices.
func (s *stream) reject(h *held, requeue bool) {
	_ = s.ch.Nack(h.DeliveryTag, false, requeue)
	delete(s.ledger.open, h.DeliveryTag)
	s.countAckFrames(1)
}

func (s *stream) releaseAnswered() error {
	for len(s.answering) > 0 && isClosed(s.answering[0].reply.confirm.Done()) {
		if !s.answering[0].reply.answered() {
			return errors.New("a reply was lost")
		}
		s.acks = append(s.acks, s.answering[0].tag)
		s.answering = s.answering[1:]
	}
	return nil
}

// paceAcks sends acknowledgements at once when they are rare or hold half of
// what the workers leave of the prefetch window, and otherwise a little later, together.
func (s *stream) paceAcks() {
	cfg := &s.src.Subscription
	spacing, urgent := ackSpacing, cfg.NoAck || len(s.acks) >= (s.src.Prefetch-cfg.Concurrency)/2
	if cfg.NoAck && s.tag == "" { // a burst would call for syncAcks, which marks a message as redelivered
		spacing, urgent = 2*ackLull, false
	}
	switch {
	case len(s.acks) == 0:
	case urgent:
		s.flushAcks()
	case s.ackArmed:
	case time.Since(s.lastAck) >= spacing:
		s.flushAcks()
	default:
		s.ackArmed = true
		s.ackTimer.Reset(spacing)
	}
}

func (s *stream) flushAcks() {
	if len(s.acks) == 0 {
		return
	}
	frames := 0
	s.ledger.acknowledge(s.acks, func(tag uint64, multiple bool) {
		_ = s.ch.Ack(tag, multiple)
		frames++
	})
	s.acks = s.acks[:0]
	s.countAckFrames(frames)
}

func (s *stream) countAckFrames(n int) {
	now := time.Now()
	if now.Sub(s.lastAck) > ackLull {
		s.ackFrames = 0
	}
	s.ackFrames += n
	s.lastAck = now
}
