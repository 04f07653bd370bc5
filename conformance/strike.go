package conformance

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// strike closes what the case opened and deletes what it left at the broker.
func (s *scene) strike() {
	s.finish()
	for _, p := range s.peers {
		s.tidy("Close", p.leave)
	}
	s.tidy("a call whose context has ended", func(context.Context) error {
		s.tasks.Wait()
		return nil
	})
	if s.h.LacksAdmin || len(s.queues)+len(s.exchanges) == 0 {
		return
	}

	connector, _ := s.h.Dial(s.t, s.h.Config)
	s.tidy("deleting its queues and exchanges", func(ctx context.Context) error {
		conn, err := s.h.Config.OpenConnector(ctx, connector)
		if err != nil {
			return err
		}
		for queue := range s.queues {
			err = errors.Join(err, conn.Admin().DeleteQueue(ctx, queue))
		}
		for exchange := range s.exchanges {
			err = errors.Join(err, conn.Admin().DeleteExchange(ctx, exchange))
		}
		return errors.Join(err, conn.Close(ctx))
	})
}

// tidy runs one step of cleaning up. It abandons a step that hangs, so that the
// driver fails one case rather than stopping the suite, and keeps quiet about a
// failure that may follow from an earlier one.
func (s *scene) tidy(what string, step func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.Background(), s.patience)
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- step(ctx) }()
	var err error
	select {
	case err = <-result:
	case <-time.After(2 * s.patience):
		err = errors.New("it ignored its deadline and did not return")
	}
	if err != nil && !s.t.Failed() {
		s.t.Errorf("%v is broken: cleaning up after the case: %s: %v", draining, what, err)
	}
}

// leave closes the peer's connection, and waits until its sockets are gone.
func (p *peer) leave(ctx context.Context) error {
	if p.conn.Health() != nil {
		p.crash()
		return nil
	}
	if err := p.conn.Close(ctx); err != nil {
		return err
	}
	sockets, counts := p.network.(interface{ Links() int })
	for counts && sockets.Links() > 0 {
		if ctx.Err() != nil {
			return fmt.Errorf("%d of its sockets stayed open", sockets.Links())
		}
		time.Sleep(clockSlack)
	}
	return nil
}
