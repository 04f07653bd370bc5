package amqp

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	maxSharedLanes = 16
	maxTrialLanes  = 8
	maxProofs      = 4096
	// smallBody is a size that every broker is taken to accept.
	smallBody = 4 << 10
	// flushPoll is how often a flush looks for a resource alarm.
	flushPoll = 50 * time.Millisecond
)

// A publisher keeps bad messages away from good ones.
//
// The broker refuses a message by closing its channel, which cuts off all the
// others in flight there. So a message shares a lane only once the broker has
// accepted one like it: same exchange, same UserID, no larger. Until then it
// goes on trial, alone on a lane. Exchanges can still be deleted, so they are
// spread over several shared lanes.
type publisher struct {
	link      *link
	shared    []laneSlot
	seed      maphash.Seed
	trials    limit
	idle      chan *lane // a spare for trials
	lastReply atomic.Pointer[flight]
	direct    sync.Map // the replyStreams that use direct reply-to, by name

	mu       sync.RWMutex
	proofs   map[proof]struct{}
	largest  int
	keyRules bool // the user has topic permissions, so routing keys need proof too
}

// A proof is a kind of message that the broker has accepted.
type proof struct{ exchange, key, user string }

type laneSlot struct {
	lane    atomic.Pointer[lane]
	opening limit
}

func newPublisher(l *link, channelMax int) *publisher {
	p := &publisher{
		link:    l,
		shared:  make([]laneSlot, min(max(channelMax/2, 1), maxSharedLanes)),
		seed:    maphash.MakeSeed(),
		trials:  make(limit, min(max(channelMax/2, 1), maxTrialLanes)),
		proofs:  map[proof]struct{}{},
		largest: smallBody,
		idle:    make(chan *lane, 1),
	}
	for i := range p.shared {
		p.shared[i].opening = make(limit, 1)
	}
	return p
}

func (p *publisher) proofOf(m *parcel) proof {
	if p.keyRules && m.exchange != "" {
		return proof{m.exchange, m.key, m.UserId}
	}
	return proof{exchange: m.exchange, user: m.UserId}
}

func (p *publisher) proven(m *parcel) bool {
	p.mu.RLock()
	defer p.mu.RUnlock()
	_, ok := p.proofs[p.proofOf(m)]
	return ok && len(m.Body) <= p.largest
}

func (p *publisher) prove(m *parcel) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.proofs) >= maxProofs {
		clear(p.proofs)
	}
	p.proofs[p.proofOf(m)] = struct{}{}
	p.largest = max(p.largest, len(m.Body))
}

// forget drops every proof, as something has changed at the broker.
func (p *publisher) forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.proofs)
}

// learn draws what it can from a refusal.
func (p *publisher) learn(e *amqp091.Error) {
	if refused(e, amqp091.NotFound, "no exchange '"+p.link.codec.exchange+"'") {
		p.link.keeper.exchangeLost.Store(true)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.keyRules = p.keyRules || refused(e, amqp091.AccessRefused, "access to topic")
}

func (p *publisher) learnFromSharedLane(e *amqp091.Error) {
	p.learn(e)
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.proofs)
	if refused(e, amqp091.PreconditionFailed, "message size") {
		p.largest = 0
	}
}

// slotFor gives the default and topic exchanges a lane each, where there are enough.
func (p *publisher) slotFor(exchange string) *laneSlot {
	n := uint64(len(p.shared))
	switch {
	case exchange == "":
		return &p.shared[0]
	case exchange == p.link.codec.exchange || n <= 2:
		return &p.shared[1%n]
	}
	return &p.shared[2+maphash.String(p.seed, exchange)%(n-2)]
}

func (p *publisher) sharedLane(ctx context.Context, exchange string) (*lane, error) {
	slot := p.slotFor(exchange)
	if ln := slot.lane.Load(); ln != nil && !isClosed(ln.done) {
		return ln, nil
	}
	return await(ctx, p.link, func() (*lane, error) {
		if err := slot.opening.enter(ctx, p.link); err != nil {
			return nil, err
		}
		defer slot.opening.leave()
		if ln := slot.lane.Load(); ln != nil && !isClosed(ln.done) {
			return ln, nil
		}
		ln, err := p.link.openLane(ctx, p.learnFromSharedLane)
		if err == nil {
			slot.lane.Store(ln)
		}
		return ln, err
	}, nil)
}

// trial publishes m alone and waits for the answer, so a refusal is m's own.
func (p *publisher) trial(ctx context.Context, m *parcel) error {
	if m.exchange != p.link.codec.exchange {
		return p.sendAlone(ctx, m)
	}
	var err error
	for range 2 {
		if err := p.link.keeper.awaitExchange(ctx); err != nil {
			return err
		}
		if err = p.sendAlone(ctx, m); !errors.Is(err, messaging.ErrNotFound) {
			break
		}
		p.link.keeper.exchangeLost.Store(true)
	}
	return err
}

func (p *publisher) sendAlone(ctx context.Context, m *parcel) (err error) {
	l := p.link
	if err := p.trials.enter(ctx, l); err != nil {
		return err
	}
	defer p.trials.leave()
	var ln *lane
	select {
	case ln = <-p.idle:
	default:
		open := func() (*lane, error) { return l.openLane(ctx, p.learn) }
		if ln, err = await(ctx, l, open, func(ln *lane) { ln.ch.close() }); err != nil {
			return err
		}
	}
	f := new(flight)
	if err = ln.publish(ctx, m, driver.Confirm, f); err != nil {
		if !ln.ch.IsClosed() {
			p.release(ln)
		}
		return err
	}
	err = f.outcome(ctx)
	if errors.Is(err, errCutOff) {
		return ln.refusalOf(m)
	}
	if f.answered() {
		p.prove(m)
	}
	if f.confirm.Acked() {
		p.release(ln)
	} else { // it had a nack, or its answer may yet close it
		l.spawn(func() { <-f.confirm.Done(); ln.ch.close() })
	}
	return err
}

func (p *publisher) release(ln *lane) {
	select {
	case p.idle <- ln:
	default:
		p.link.spawn(ln.ch.close)
	}
}

// refusalOf is the error for the message that closed the lane.
func (ln *lane) refusalOf(m *parcel) error {
	switch {
	case ln.refusal == nil:
		return unconfirmed(errCutOff)
	case missing(ln.refusal):
		return driver.NoExchange(m.exchange)
	}
	return ln.link.classify(ln.refusal)
}

// flush waits for the answers to what was published without waiting for them.
// It gives up during a resource alarm, when none will come.
func (p *publisher) flush(ctx context.Context, slot *laneSlot) error {
	ln := slot.lane.Load()
	if ln == nil {
		return nil
	}
	for _, f := range ln.unawaited() {
		for !isClosed(f.confirm.Done()) {
			select {
			case <-f.confirm.Done():
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(flushPoll):
				if p.link.blocked() {
					return messaging.ErrBlocked
				}
			}
		}
		if !f.answered() && p.link.down() {
			return p.link.downError()
		}
	}
	return nil
}

func (l *link) Flush(ctx context.Context) error {
	for i := range l.publisher.shared {
		if err := l.publisher.flush(ctx, &l.publisher.shared[i]); err != nil {
			return fmt.Errorf("%w: flush: %w", messaging.ErrUnconfirmed, err)
		}
	}
	return nil
}
