package realm

import (
	"context"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

func (l *link) Claim(ctx context.Context, role messaging.Role, name string) (func(context.Context) error, error) {
	id, err := l.open(ctx, ext.TypeClaim, &ext.Name{Role: role, Name: name}, nil, nil)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) error { return l.release(ctx, id) }, nil
}

type watch struct {
	tell  func(online bool)
	told  bool          // the reader's own
	known chan struct{} // closed after the first tell
}

func (l *link) Watch(ctx context.Context, role messaging.Role, name string, f func(online bool)) (func(), error) {
	w := &watch{tell: f, known: make(chan struct{})}
	id, err := l.open(ctx, ext.TypeWatch, &ext.Name{Role: role, Name: name}, nil, w)
	if err != nil {
		return nil, err
	}
	select {
	case <-w.known:
		return func() { l.abandon(id) }, nil
	case <-l.Done():
	case <-ctx.Done():
	}
	l.abandon(id)
	return nil, l.down(ctx)
}

func (w *watch) receive(f ext.Frame) error {
	if f.Type != ext.TypePresence {
		return f.Unexpected()
	}
	var online ext.Number
	if err := f.Decode(&online); err != nil {
		return err
	}
	if w.tell(online != 0); !w.told {
		w.told = true
		close(w.known)
	}
	return nil
}
