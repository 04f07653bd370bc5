package cork

import (
	"net"
	"slices"
	"testing"
)

type recorder struct {
	net.Conn
	writes []int
}

func (r *recorder) Write(p []byte) (int, error) {
	r.writes = append(r.writes, len(p))
	return len(p), nil
}

func TestWritesAreGatheredInOrder(t *testing.T) {
	r := new(recorder)
	c := Conn{Conn: r}
	write := func(sizes ...int) {
		for _, size := range sizes {
			if n, err := c.Write(make([]byte, size)); n != size || err != nil {
				t.Fatal(n, err)
			}
		}
	}
	write(1)
	c.Cork()
	write(2, 3, bufferSize+1, 4, 5)
	if err := c.Uncork(); err != nil {
		t.Fatal(err)
	}
	write(6)
	if want := []int{1, 5, bufferSize + 1, 9, 6}; !slices.Equal(r.writes, want) {
		t.Errorf("writes of %v, want %v", r.writes, want)
	}
}
