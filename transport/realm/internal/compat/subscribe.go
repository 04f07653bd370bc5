package compat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

const (
	defaultAckTimeout = 30 * time.Second
	// maxTimer is the longest wait that JavaScript can time; a longer one ends at once.
	maxTimer   = math.MaxInt32 * time.Millisecond
	maxMembers = 256
)

// Every subscription is a topic, which ignores its producer but for the key.
// This producer has a hyphen, so that Remove can spell the key another way.
const (
	nobodyHead, nobodyTail = "ferry", "$any"
	nobody                 = nobodyHead + "-" + nobodyTail
)

// A subscription is the argument of SUBSCRIBE. Ack is safe only with Durable.
type subscription struct {
	Event      string `json:"event"`
	Producer   string `json:"producer"`
	Consumer   string `json:"consumer"`
	ConsumerID string `json:"consumer_id"`
	Mode       string `json:"mode,omitempty"`
	Group      string `json:"group,omitempty"`
	Durable    bool   `json:"durable"`
	Ack        bool   `json:"ack"`
	AckTimeout string `json:"ack_timeout,omitempty"`
	Retry      *retry `json:"retry,omitempty"`
}

type retry struct {
	MaxAttempts int    `json:"max_attempts"`
	Delay       string `json:"delay"`
	Backoff     string `json:"backoff"`
}

// subscriptionFor asks for all that src may select, stored and acknowledged.
// The server folds case and cannot be relied on for From, so the stream
// narrows it down.
func subscriptionFor(src driver.Source) (sub subscription, err error) {
	cfg := src.Subscription
	switch {
	case src.Kind == driver.Replies:
		return sub, unsupported("RPC", useOurServer)
	case cfg.Queue != "":
		return sub, unsupported("a subscription to a Queue", "subscribe to a Topic, and share the work with a Group")
	case cfg.AckTimeout > maxTimer:
		return sub, unsupported("an AckTimeout over 24 days", "shorten it")
	}
	sub = subscription{
		Event: src.Pattern, Producer: nobody, Mode: "topic", Durable: true, Ack: true,
		AckTimeout: milliseconds(cmp.Or(cfg.AckTimeout, defaultAckTimeout)),
	}
	if cfg.Group != "" {
		sub.Group = src.Queue // the server would pool a group's selectors
	}
	sub.Retry, err = retryFor(cfg.Retry)
	return sub, err
}

func retryFor(p messaging.RetryPolicy) (*retry, error) {
	r := &retry{MaxAttempts: p.MaxAttempts, Delay: milliseconds(min(p.Delay, p.MaxDelay)), Backoff: "fixed"}
	longest := float64(min(p.Delay, p.MaxDelay))
	if p.Backoff != 1 && p.Delay < p.MaxDelay && p.MaxAttempts > 2 {
		r.Backoff, longest = "exponential", math.Ldexp(longest, p.MaxAttempts-2)
	}
	switch {
	case p.MaxAttempts < 0:
		return nil, unsupported("Retry.MaxAttempts of -1", "set a limit, since only that makes a dead letter")
	case r.Backoff != "fixed" && p.Backoff != 2:
		return nil, unsupported("a Retry.Backoff other than 1 or 2", "use one of those")
	case longest > float64(p.MaxDelay):
		return nil, unsupported("a Retry.MaxDelay that caps the backoff", "raise it, lower MaxAttempts, or set Backoff to 1")
	case longest > float64(maxTimer):
		return nil, unsupported("a retry delay over 24 days", "shorten it")
	}
	return r, nil
}

func milliseconds(d time.Duration) string {
	return strconv.FormatInt((d+time.Millisecond-1).Milliseconds(), 10) + "ms"
}

func (l *link) Consume(ctx context.Context, src driver.Source, listener driver.StreamListener) (driver.Stream, error) {
	sub, err := subscriptionFor(src)
	if err != nil {
		return nil, err
	}
	st := newStream(l, src, listener)
	if sub.Group != "" {
		st.seat, err = l.joinGroup(ctx, sub.Group, st.handle)
	} else {
		st.seat, err = l.occupy(ctx, src.Queue, st.handle)
	}
	if err != nil {
		return nil, err
	}
	sub.Consumer, sub.ConsumerID = st.seat.name, st.seat.name
	if err := st.subscribe(ctx, event("SUBSCRIBE", sub)); err != nil {
		st.seat.discard()
		l.lost.add(st.seat.name, st.seat.socket)
		return nil, l.blame(ctx, err)
	}
	st.seat.adopt()
	return st, nil
}

// joinGroup takes the seat that this connector lost, or else the lowest free
// one. The server keeps a backlog for each member and never moves it, so
// numbered seats are what lets a new member inherit an old one's.
func (l *link) joinGroup(ctx context.Context, group string, handle handler) (seat, error) {
	names := l.lost.beginningWith(group + "#")
	for n := range maxMembers {
		names = append(names, group+"#"+strconv.Itoa(n+1))
	}
	for _, name := range names {
		if s, err := l.occupy(ctx, name, handle); !errors.Is(err, messaging.ErrNameTaken) {
			return s, err
		}
	}
	return seat{}, unsupported(fmt.Sprintf("a Group of more than %d members", maxMembers), useOurServer)
}

// Remove cannot count on UNSUBSCRIBE, which the server ignores from a named
// consumer. So it first replaces the subscription with one that has its key
// but a topic that nobody uses, and whose unacknowledged replay deletes the
// backlog.
func (l *link) Remove(ctx context.Context, src driver.Source) error {
	s, err := l.occupy(ctx, src.Queue, nil)
	if errors.Is(err, messaging.ErrNameTaken) {
		return nil
	} else if err != nil {
		return err
	}
	err = s.ask(ctx,
		event("SUBSCRIBE", subscription{Event: nobodyTail + "-" + src.Pattern, Producer: nobodyHead, Mode: "topic", Consumer: s.name, ConsumerID: s.name}),
		event("UNSUBSCRIBE", sio.Key(nobody, src.Pattern)))
	if err = cmp.Or(err, s.vacate(ctx)); err != nil {
		return l.blame(ctx, err)
	}
	return nil
}

// matches reports whether pattern selects topic, case and all.
func matches(pattern, topic string) bool {
	for pattern != "#" {
		want, patternRest, patternGoesOn := strings.Cut(pattern, "/")
		level, topicRest, topicGoesOn := strings.Cut(topic, "/")
		if want != "+" && want != level {
			return false
		}
		if !patternGoesOn || !topicGoesOn {
			return patternGoesOn == topicGoesOn || patternRest == "#"
		}
		pattern, topic = patternRest, topicRest
	}
	return true
}
