package amqp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	// laneWindow is the most unconfirmed messages on a lane.
	laneWindow = 4096
	// laneTenure is how long a lane serves before a nack can retire it: less
	// than a publish takes to use up its attempts.
	laneTenure = 100 * time.Millisecond
	// lanePatience is how long publishers wait for a retiring lane's answers.
	lanePatience = 3 * time.Second
)

// What became of a flight, beside the errors of the driver contract.
var (
	errLaneClosed = errors.New("the channel had closed, or is about to") // so it was not sent
	errCutOff     = errors.New("the broker closed the channel before it confirmed")
	errMistakable = errors.New("the broker returned a message with the same address and ID")
	errOverdue    = errors.New("the broker has not answered, on a channel where it turned down another message")
	errNacked     = fmt.Errorf("%w: the broker did not take it; a queue that it reaches is full or unavailable", messaging.ErrUnconfirmed)
)

// A lane is a channel in confirm mode.
//
// If a channel's first message to a quorum queue finds the leader's node down,
// RabbitMQ 3 nacks all that the channel sends to that queue until the node is
// back, and takes 7 s over each if the node is silent. So a lane that has had a
// nack gives way to a new one.
type lane struct {
	link    *link
	ch      *channel
	done    chan struct{}  // closed once the channel has, and refusal is set
	refusal *amqp091.Error // why the broker closed it, if it did
	overdue chan struct{}  // closed once it has been retiring for lanePatience
	drained atomic.Bool    // it retired with every flight answered
	direct  bool           // its channel also receives direct replies

	mu       sync.Mutex
	flights  []*flight // oldest first; some may have been confirmed
	last     *flight
	tenure   time.Time // when a nack may first retire it
	kept     bool      // a call has got through, so no nack retires it
	nacked   bool
	retiring bool
}

// A flight is a published message on its way to being confirmed. It uses the
// library's deferred confirms: the stream of confirms can turn a nack into an
// ack, and makes each wait for those before it.
type flight struct {
	lane              *lane
	confirm           *amqp091.DeferredConfirmation
	exchange, key, id string
	mode              driver.Mode
	mandatory         bool
	returned, suspect atomic.Bool // suspect: a return was for this or its twin
}

// openLane opens a lane. If the broker closes it, onRefusal, which may be nil,
// hears before any publisher does.
func (l *link) openLane(ctx context.Context, onRefusal func(*amqp091.Error)) (*lane, error) {
	ch, err := l.publishing.open(ctx)
	if err != nil {
		return nil, err
	}
	if err := ch.Confirm(false); err != nil {
		return nil, err
	}
	// The library offers each return twice and reads on only when both are
	// taken, so a return is recorded before the confirm that follows it.
	returns := ch.NotifyReturn(make(chan amqp091.Return))
	recorded := ch.NotifyReturn(make(chan amqp091.Return))
	ln := &lane{link: l, ch: ch, done: make(chan struct{}), overdue: make(chan struct{}), tenure: time.Now().Add(laneTenure)}
	started := l.spawn(func() {
		defer close(ln.done)
		for r := range returns {
			ln.recordReturn(&r)
			<-recorded
		}
		if e := <-ch.closed; e != nil && !l.down() {
			if ln.refusal = e; onRefusal != nil {
				onRefusal(e)
			}
			ln.reportLosses()
		}
	})
	if !started {
		return nil, l.downError()
	}
	return ln, nil
}

// recordReturn finds a return's flight by address and ID, for want of a number.
func (ln *lane) recordReturn(r *amqp091.Return) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.trim()
	var matches []*flight
	for _, f := range ln.flights {
		if f.id == r.MessageId && f.key == r.RoutingKey && f.exchange == r.Exchange &&
			f.mandatory && !f.returned.Load() && !f.answered() {
			matches = append(matches, f)
		}
	}
	for _, f := range matches {
		if len(matches) == 1 && !f.suspect.Load() {
			f.returned.Store(true)
		} else {
			f.suspect.Store(true)
		}
	}
}

// reportLosses speaks for the cut-off messages that no Send is waiting for.
func (ln *lane) reportLosses() {
	ln.mu.Lock()
	lost := map[driver.Mode]int{}
	for _, f := range ln.flights {
		if !f.confirm.Acked() {
			lost[f.mode]++
		}
	}
	ln.mu.Unlock()
	if n := lost[driver.NoConfirm]; n > 0 {
		ln.link.warn(fmt.Sprintf("%d messages published with NoConfirm may be lost", n), ln.refusal)
	}
	if lost[driver.Reply] > 0 { // their requests must come again, unacknowledged
		ln.link.fail(fmt.Errorf("replies were lost: %s", reasonOf(ln.refusal)))
	}
}

// answered reports whether the broker has acked or nacked f. The library also
// gives a nack for a closed channel.
func (f *flight) answered() bool {
	return isClosed(f.confirm.Done()) && (f.confirm.Acked() || !f.lane.ch.IsClosed() || f.lane.drained.Load())
}

// awaitsReply reports whether f is a call that got through, and whose reply can
// come on no other lane.
func (f *flight) awaitsReply() bool { return f.lane.direct && f.confirm.Acked() && !f.returned.Load() }

func (ln *lane) trim() {
	for len(ln.flights) > 0 && ln.flights[0].answered() {
		ln.nacked = ln.nacked || !ln.flights[0].confirm.Acked()
		ln.kept = ln.kept || ln.flights[0].awaitsReply()
		ln.flights[0] = nil
		ln.flights = ln.flights[1:]
	}
}

// isKept looks for a call that got through, even behind an unanswered one.
func (ln *lane) isKept() bool {
	ln.kept = ln.kept || slices.ContainsFunc(ln.flights, (*flight).awaitsReply)
	return ln.kept
}

// retires reports whether the lane takes no more messages.
func (ln *lane) retires() bool {
	if ln.trim(); ln.retiring || !ln.nacked || time.Now().Before(ln.tenure) || ln.isKept() {
		return ln.retiring
	}
	ln.retiring = true
	flights := slices.Clone(ln.flights)
	ln.link.spawn(func() { ln.retire(flights) })
	return true
}

// retire closes the lane once its last flights are answered. Direct calls have
// no other lane meanwhile, so theirs waits only for lanePatience.
func (ln *lane) retire(flights []*flight) {
	answered := awaitAnswers(flights, time.After(lanePatience))
	if ln.reprieve() {
		return
	}
	if !answered {
		close(ln.overdue)
		answered = !ln.direct && awaitAnswers(flights, nil)
	}
	ln.drained.Store(answered && !ln.ch.IsClosed())
	ln.ch.close()
}

func awaitAnswers(flights []*flight, giveUp <-chan time.Time) bool {
	for _, f := range flights {
		select {
		case <-f.confirm.Done():
		case <-giveUp:
			return false
		}
	}
	return true
}

func (ln *lane) heedNack() {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.nacked = true
	ln.retires()
}

// reprieve calls off the lane's retirement if one of its last flights was a
// call that got through.
func (ln *lane) reprieve() bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.retiring = !ln.isKept()
	return !ln.retiring
}

// obstacle returns what a publish must wait for, or nil.
func (ln *lane) obstacle() <-chan struct{} {
	if a := ln.link.alarm.Load(); a != nil {
		return a.over
	}
	if len(ln.flights) >= laneWindow {
		if ln.flights = slices.DeleteFunc(ln.flights, (*flight).answered); len(ln.flights) >= laneWindow {
			return ln.flights[0].confirm.Done()
		}
	}
	return ln.ch.socket.wire.full()
}

// publish sends p as f, once there is room. After an error it was not sent.
func (ln *lane) publish(ctx context.Context, p *parcel, mode driver.Mode, f *flight) error {
	for {
		if ln.ch.IsClosed() {
			return ln.closedError()
		}
		ln.mu.Lock()
		if ln.retires() {
			ln.mu.Unlock()
			return errLaneClosed
		}
		obstacle := ln.obstacle()
		if obstacle == nil {
			break
		}
		ln.mu.Unlock()
		if err := ln.link.wait(ctx, obstacle); err != nil {
			return err
		}
	}
	confirm, err := ln.ch.PublishWithDeferredConfirm(p.exchange, p.key, p.mandatory, false, p.Publishing)
	if err != nil {
		ln.mu.Unlock()
		if errors.Is(err, amqp091.ErrClosed) {
			return ln.closedError()
		}
		return fmt.Errorf("%w: %w", messaging.ErrInvalid, err)
	}
	f.lane, f.confirm, f.mode = ln, confirm, mode
	f.exchange, f.key, f.id, f.mandatory = p.exchange, p.key, p.MessageId, p.mandatory
	ln.flights, ln.last = append(ln.flights, f), f
	if mode == driver.Reply {
		ln.link.publisher.lastReply.Store(f)
	}
	ln.mu.Unlock()
	return nil
}

func (ln *lane) closedError() error {
	if <-ln.done; ln.link.down() {
		return ln.link.downError()
	}
	return errLaneClosed
}

// wait returns nil once f is answered or cut off, or else why it stopped waiting.
func (f *flight) wait(ctx context.Context) error {
	if isClosed(f.confirm.Done()) {
		return nil
	}
	select {
	case <-f.confirm.Done():
		return nil
	case <-f.lane.overdue:
		return errOverdue
	case <-ctx.Done():
		return ctx.Err()
	case <-f.lane.link.Done():
		return f.lane.link.downError()
	}
}

// outcome waits for the broker's answer.
func (f *flight) outcome(ctx context.Context) error {
	l := f.lane.link
	if err := f.wait(ctx); err != nil && !f.confirm.Acked() {
		return unconfirmed(err)
	}
	switch {
	case f.returned.Load() && f.exchange == "":
		return driver.NoQueue(f.key)
	case f.returned.Load():
		return driver.ErrUnrouted
	case f.suspect.Load():
		return errMistakable
	case f.confirm.Acked():
		return nil
	case f.answered():
		f.lane.heedNack()
		return errNacked
	}
	if <-f.lane.done; l.down() {
		return unconfirmed(l.downError())
	}
	return errCutOff
}

func (ln *lane) unacked() (n int) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	for _, f := range ln.flights {
		if !f.confirm.Acked() {
			n++
		}
	}
	return n
}

// wasLast reports whether nothing followed f on its lane.
func (f *flight) wasLast() bool {
	f.lane.mu.Lock()
	defer f.lane.mu.Unlock()
	return f.lane.last == f
}

func unconfirmed(cause error) error { return fmt.Errorf("%w: %w", messaging.ErrUnconfirmed, cause) }

// unawaited returns the unanswered flights that no Send is waiting for.
func (ln *lane) unawaited() []*flight {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(ln.flights), func(f *flight) bool {
		return f.mode == driver.Confirm || f.answered()
	})
}
