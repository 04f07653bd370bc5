//go:build interop

package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

const (
	amqplib  = "amqplib.js"
	jobCount = 20
)

type job struct {
	N    int    `json:"n"`
	Task string `json:"task"`
}

var hello = messaging.Topology{Queues: []messaging.Queue{{Name: "hello", Transient: true}}}

func TestJobsFromAmqplib(t *testing.T) {
	for name, cfg := range map[string]messaging.SubscriptionConfig{
		"as it is": {Queue: "hello"},
		"existing": {Queue: "hello", Existing: true},
		"declared": {Queue: "hello", Topology: hello},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.start(amqplib, "send").finish()
			done := make(chan job, jobCount)
			cfg.Retry.Delay = 10 * time.Millisecond
			r.subscribe(cfg, messaging.Handle(func(_ context.Context, j job, d *messaging.Delivery) error {
				if j.N == jobCount && d.Attempt == 1 {
					return errors.New("the last job fails once")
				}
				done <- j
				return nil
			}))
			for n := 1; n <= jobCount; n++ {
				if got, want := receive(r, done), (job{n, "résumé"}); got != want {
					t.Fatalf("got %+v, want %+v", got, want)
				}
			}
		})
	}
}

// Ferry declares the queue first, in a form that amqplib's declaration matches.
func TestJobsToAmqplib(t *testing.T) {
	r := newRig(t)
	publisher, err := r.Publisher(r.ctx, messaging.PublisherConfig{Topology: hello})
	check(t, err)
	for n := 1; n <= jobCount; n++ {
		check(t, messaging.Publish(r.ctx, publisher, messaging.Message{Queue: "hello"}, job{n, "résumé"}))
	}
	worker := r.start(amqplib, "work")
	worker.expect("ready")
	for n := 1; n <= jobCount; n++ {
		worker.expect(fmt.Sprint(n, " résumé"))
	}
	worker.finish()
}
