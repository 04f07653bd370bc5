package faulttest

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// A route is one of the two ways in which the load's messages travel.
type route int

const (
	viaQueue route = iota
	viaTopic
)

const (
	jobsQueue = "jobs"
	echoQueue = "echo"

	// callLimit is the deadline of each publish and call in the load.
	callLimit = 2 * time.Second
	// pace is how often each of the load's goroutines publishes or calls.
	pace = 25 * time.Millisecond
)

// startLoad publishes on both routes, in batches of one to four, and makes
// calls, until stopLoad.
func (s *scene) startLoad() {
	ctx, cancel := context.WithCancel(s.t.Context())
	var wg sync.WaitGroup
	repeat := func(step func(i int)) {
		wg.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				next := time.After(pace)
				step(i)
				<-next
			}
		})
	}
	s.ledger.watchPauses(true)
	for range max(s.publishers, 1) {
		repeat(func(i int) { s.publish(viaQueue, 1+i%4) })
		repeat(func(i int) { s.publish(viaTopic, 1+i%4) })
	}
	repeat(s.call)
	s.stopLoad = func() {
		s.ledger.watchPauses(false)
		cancel()
		wg.Wait()
	}
}

// publish sends a batch, and returns what became of each message.
func (s *scene) publish(r route, count int) []error {
	first := s.ledger.issue(count)
	batch := make([]messaging.Message, count)
	for i := range batch {
		batch[i] = messaging.Message{ID: strconv.Itoa(first + i), Body: []byte(body(first + i)), Queue: jobsQueue}
		if r == viaTopic {
			batch[i].Queue, batch[i].Topic = "", "events/load"
		}
	}
	err := onTime(s.t, "Publish", callLimit, func(ctx context.Context) error { return s.publisher.Publish(ctx, batch...) })
	errs := make([]error, count)
	for i := range errs {
		errs[i] = err
		if batchErr, ok := errors.AsType[*messaging.BatchError](err); ok {
			errs[i] = batchErr.Errs[i]
		}
		s.ledger.published(first+i, errs[i])
	}
	return errs
}

func (s *scene) call(i int) {
	_ = onTime(s.t, "Call", callLimit, func(ctx context.Context) error {
		reply, err := s.rpc.Call(ctx, messaging.Message{Queue: echoQueue, Body: []byte(body(i))})
		switch {
		case err != nil:
		case string(reply.Body) != body(i):
			s.t.Errorf("call %d got the reply %q", i, reply.Body)
		default:
			s.ledger.answered()
		}
		return err
	})
}

// echo answers a call, and retries any other message once.
func echo(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
	switch {
	case d.ReplyTo == "" && d.Attempt == 1:
		return messaging.Requeue, nil
	case d.ReplyTo == "":
		return messaging.Ack, nil
	}
	return messaging.Ack, d.Reply(ctx, messaging.Message{Body: d.Body})
}

// awaitProgress waits until every part of the running load has worked anew.
func (s *scene) awaitProgress(messages int) {
	s.t.Helper()
	before := s.ledger.counts()
	eventually(s.t, func() error {
		now := s.ledger.counts()
		if now.confirmed < before.confirmed+2*messages || now.answered < before.answered+2 ||
			now.handled[viaQueue] < before.handled[viaQueue]+messages || now.handled[viaTopic] < before.handled[viaTopic]+messages {
			return errors.Join(fmt.Errorf("the load went only from %+v to %+v", before, now), s.conn.Health())
		}
		return nil
	})
}

// awaitFailedPublish waits until a publish of the running load has given up.
func (s *scene) awaitFailedPublish() {
	s.t.Helper()
	before := s.ledger.counts().failed
	eventually(s.t, func() error {
		if s.ledger.counts().failed == before {
			return errors.New("no publish has returned an error")
		}
		return nil
	})
}
