package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func TestResending(t *testing.T) {
	unconfirmed, noRoute := messaging.ErrUnconfirmed, messaging.ErrNoRoute
	batch := func(errs ...error) error { return &messaging.BatchError{Errs: errs} }
	msgs := []messaging.Message{{Topic: "x", ID: "a"}, {Topic: "y", ID: "b"}, {Topic: "x", ID: "c"}}
	for name, c := range map[string]struct {
		maxAttempts int
		answers     []error
		sent        string
		want        [3][]error
	}{
		"only what is in doubt": {
			answers: []error{batch(nil, unconfirmed, noRoute)},
			sent:    "[[a b c] [b]]", want: [3][]error{2: {noRoute}},
		},
		"never behind a later message to the same address": {
			answers: []error{batch(unconfirmed, unconfirmed, nil)},
			sent:    "[[a b c] [b]]", want: [3][]error{0: {unconfirmed}},
		},
		"up to MaxAttempts": {
			maxAttempts: 2, answers: []error{batch(nil, nil, unconfirmed), unconfirmed},
			sent: "[[a b c] [c]]", want: [3][]error{2: {unconfirmed}},
		},
		"what was not sent uses no attempt": {
			maxAttempts: 1, answers: []error{driver.ErrLinkDown, messaging.ErrBlocked},
			sent: "[[a b c] [a b c] [a b c]]",
		},
		"a refusal does not erase an earlier doubt": {
			answers: []error{batch(nil, nil, unconfirmed), noRoute},
			sent:    "[[a b c] [c]]", want: [3][]error{2: {noRoute, unconfirmed}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newScript(t)
				s.answers = c.answers
				errs := make([]error, len(msgs))
				if err := s.publish(messaging.PublisherConfig{MaxAttempts: c.maxAttempts}, msgs...); err != nil {
					failed, ok := errors.AsType[*messaging.BatchError](err)
					if !ok {
						t.Fatalf("got %v, want a BatchError", err)
					}
					errs = failed.Errs
				}
				if got := fmt.Sprint(s.sent); got != c.sent {
					t.Errorf("sent %s, want %s", got, c.sent)
				}
				for i, err := range errs {
					missing := slices.ContainsFunc(c.want[i], func(want error) bool { return !errors.Is(err, want) })
					if missing || (err == nil) != (c.want[i] == nil) {
						t.Errorf("message %d: got %v, want %v", i, err, c.want[i])
					}
				}
			})
		})
	}
}

func TestPublishWithNoDeadlineGivesUpAfterThirtySeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(t)
		s.answers = slices.Repeat([]error{messaging.ErrBlocked}, 1000)
		start := time.Now()
		err := s.publish(messaging.PublisherConfig{}, messaging.Message{Topic: "x"})
		if !errors.Is(err, messaging.ErrBlocked) || !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, messaging.ErrUnconfirmed) {
			t.Errorf("got %v, want a refusal that is ErrBlocked and a deadline", err)
		}
		if took := time.Since(start); took != 30*time.Second {
			t.Errorf("took %v", took)
		}
	})
}

func TestPublishBringsBackADeletedExchangeWithItsBindings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(t)
		exchanges := []messaging.Exchange{{Name: "x", Type: "fanout"}}
		sub := s.subscribe(messaging.SubscriptionConfig{Topology: messaging.Topology{
			Exchanges: exchanges, Queues: []messaging.Queue{{}}, Bindings: []messaging.Binding{{Exchange: "x"}},
		}}, func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
			return messaging.Ack, nil
		})
		check(s.Admin().DeleteExchange(t.Context(), "x"))
		check(s.publish(messaging.PublisherConfig{}, messaging.Message{Exchange: "x"}))
		synctest.Wait()
		if got := sub.Stats().Acked; got != 1 {
			t.Errorf("the subscription handled %d messages, want 1", got)
		}
	})
}
