package amqp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

const (
	// A move that fails is tried again after growing pauses, up to movePause.
	firstMovePause = 15 * time.Millisecond
	movePause      = time.Second
	// The most that a stream holds, beyond its prefetch, during a resource alarm.
	maxStalledMessages = 20_000
	maxStalledBytes    = 64 << 20
)

type destination uint8

const (
	toRetries destination = iota
	toSuspects
	toDead
)

// A move takes a message to a side queue: a copy is published, and once that
// is confirmed the original is acknowledged.
type move struct {
	*held
	to     destination
	at     time.Time // when a retry is due, or a dead letter died
	reason string
	err    error
}

// moving is a stream's moves. One batch is under way at a time.
type moving struct {
	queued  []move
	busy    bool
	mover   sync.WaitGroup
	results chan []move

	count, bytes int // of all, queued or under way
	inWindow     int // those that take up the present consumer's prefetch
}

func (s *stream) enqueue(m move) {
	s.moving.queued = append(s.moving.queued, m)
	s.account(m.held, +1)
}

func (s *stream) account(h *held, n int) {
	s.moving.count += n
	s.moving.bytes += n * (len(h.Body) + fieldSize(h.Headers))
	if h.ConsumerTag == s.tag {
		s.moving.inWindow += n
	}
}

func (s *stream) tendMoves() error {
	m := &s.moving
	if m.count == 0 {
		return nil
	}
	if !m.busy {
		batch := m.queued
		m.queued, m.busy = nil, true
		m.mover.Go(func() {
			s.carryOut(batch)
			m.results <- batch
		})
	}
	if s.tag == "" || m.inWindow < s.src.Prefetch || !s.link.blocked() || m.count >= maxStalledMessages || m.bytes >= maxStalledBytes {
		return nil
	}
	// An alarm has filled the window with messages that cannot be moved, and it
	// may take consuming to end it. A new consumer has a new window.
	oldTag, old := s.tag, s.deliveries
	var err error
	if s.tag, s.deliveries, err = s.ch.consume(s.src.Queue, s.src.Prefetch); err != nil {
		return err
	}
	m.inWindow = 0
	return s.cancelConsumer(oldTag, old)
}

// carryOut publishes the copies, and sets each move's err.
func (s *stream) carryOut(moves []move) {
	l := s.link
	todo := make([]*move, len(moves))
	for i := range moves {
		todo[i] = &moves[i]
	}
	// A side queue may have been deleted, or be electing a leader.
	for pause := firstMovePause; ; pause *= 4 {
		s.sides.provide(todo, slices.ContainsFunc(todo, func(m *move) bool { return errors.Is(m.err, messaging.ErrNoRoute) }))
		ready := slices.DeleteFunc(slices.Clone(todo), func(m *move) bool { return m.err != nil })
		parcels := make([]parcel, len(ready))
		for i, m := range ready {
			parcels[i] = s.parcelFor(m)
		}
		for i, err := range l.sendMoved(s.work, parcels) {
			ready[i].err = err
		}
		todo = slices.DeleteFunc(todo, func(m *move) bool { return m.err == nil })
		if len(todo) == 0 || pause > movePause || l.sleep(s.work, pause) != nil {
			break
		}
	}
	if i := slices.IndexFunc(moves, func(m move) bool { return m.err != nil }); i >= 0 {
		l.warn(fmt.Sprintf("a retry or dead letter of queue %q could not be stored, so its message comes again", s.src.Queue), moves[i].err)
	}
}

// sendMoved publishes forwarded messages. A login by token may not be the user
// that it names, so a message refused with a UserID goes again without.
func (l *link) sendMoved(ctx context.Context, parcels []parcel) []error {
	errs := l.sendParcels(ctx, parcels...)
	for i, p := range parcels {
		if p.UserId != "" && errors.Is(errs[i], messaging.ErrInvalid) {
			p.UserId = ""
			errs[i] = l.sendParcels(ctx, p)[0]
		}
	}
	return errs
}

func (s *stream) parcelFor(m *move) parcel {
	c, queue := &s.link.codec, s.src.Queue
	switch m.to {
	case toRetries:
		p := c.delayed(&m.Delivery, queue, m.at)
		p.set(headerAttempt, int64(attemptOf(&m.Delivery)+1))
		return p
	case toSuspects:
		p, life := c.forward(&m.Delivery, suspectQueue(queue))
		life.write(&p, life.left())
		p.set(headerLosses, int64(m.losses()))
		return p
	}
	p, life := c.forward(&m.Delivery, deadQueue(queue))
	life.expires = time.Time{}
	life.write(&p, 0)
	p.set(headerReason, m.reason)
	p.set(headerDeadAt, m.at.UnixNano())
	return p
}

func (s *stream) finishMoves(moves []move) {
	s.moving.busy = false
	for _, m := range moves {
		s.account(m.held, -1)
		switch {
		case m.err == nil:
			s.acks = append(s.acks, m.DeliveryTag)
			s.trial.pending = s.trial.pending || m.to == toSuspects
		case m.to == toSuspects && !m.suspect:
			s.offer(m.held)
		default:
			s.reject(m.held, true)
		}
	}
}
