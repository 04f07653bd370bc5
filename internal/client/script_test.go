package client_test

import (
	"context"
	"crypto/rand"
	"sync"
	"testing"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
	_ "github.com/ferrymq/ferry/transport/memory"
)

// A script is a memory connection whose sends a test can answer itself.
type script struct {
	driver.Connector
	messaging.Connection
	t *testing.T

	mu      sync.Mutex
	answers []error    // for the next sends, which then reach no broker
	sent    [][]string // the IDs in each send
}

type scriptedLink struct {
	driver.Link
	driver.Admin
	script *script
}

func newScript(t *testing.T) *script {
	s := &script{t: t}
	cfg := transport.Config{URL: "memory://" + rand.Text(), OnEvent: func(messaging.Event) {}}
	s.Connector = must(cfg.Connector())
	s.Connection = must(cfg.OpenConnector(t.Context(), s))
	t.Cleanup(func() { check(s.Close(context.Background())) })
	return s
}

func (s *script) Connect(ctx context.Context, l driver.LinkListener) (driver.Link, error) {
	link, err := s.Connector.Connect(ctx, l)
	admin, _ := link.(driver.Admin)
	return scriptedLink{link, admin, s}, err
}

func (l scriptedLink) Send(ctx context.Context, b *driver.Batch) error {
	s := l.script
	s.mu.Lock()
	defer s.mu.Unlock()
	var ids []string
	for _, m := range b.Messages {
		ids = append(ids, m.ID)
	}
	s.sent = append(s.sent, ids)
	if len(s.answers) == 0 {
		return l.Link.Send(ctx, b)
	}
	answer := s.answers[0]
	s.answers = s.answers[1:]
	return answer
}

func (s *script) publish(cfg messaging.PublisherConfig, msgs ...messaging.Message) error {
	return must(s.Publisher(s.t.Context(), cfg)).Publish(context.Background(), msgs...)
}

func (s *script) subscribe(cfg messaging.SubscriptionConfig, h messaging.Handler) messaging.Subscription {
	return must(must(s.Consumer(s.t.Context(), messaging.ConsumerConfig{})).Subscribe(s.t.Context(), cfg, h))
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
